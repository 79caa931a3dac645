name: research

models:
  main:
    provider: openai-compatible
    model: ${LLM_MODEL:-llama3.2}
    base_url: ${LLM_BASE_URL:-http://localhost:11434/v1}
    api_key_env: ${LLM_API_KEY_ENV:-}  # the name of the variable that holds the key, if the server wants one
    max_output_tokens: ${LLM_MAX_TOKENS:-1024}
    temperature: 0
    timeout: 5m

roles:
  planner:
    description: Outlines the report.
    model: main
    prompt: >-
      Outline a short report that answers the question. Give each section a heading and the one question that it
      answers. A simple question needs one section. Do not answer anything.
    output: contracts:Outline
  reader:
    description: Takes notes from one source.
    model: main
    prompt: >-
      Quote the source's sentences that bear on the questions, and say briefly what it claims.
      If none does, quote its first words and set relevant to false.
    output: contracts:Notes
    evidence: required
  judge:
    description: Settles conflicts between sources.
    model: main
    prompt: >-
      Where sources contradict each other, set aside the one that is older, second-hand or less supported, and say why.
      Sources about different things of the same name do not conflict. With no conflict, set nothing aside.
    output: contracts:Ruling
  writer:
    description: Writes one section from the sources' quotes.
    model: main
    prompt: >-
      Answer the section's question in one paragraph, from the sources' quotes alone. If they are about different
      things of the same name, answer for each.
    output: contracts:Section
    evidence: required
  assembler:
    description: Puts the sections in order and lists the sources, with no model.
    handler: assembler:assemble
    timeout: 30s

workflows:
  research:
    description: Answer a question from documents that may disagree, in a report that cites them.
    input:
      type: object
      required: [question, documents]
      properties:
        question: {type: string, pattern: '\S'}
        documents:
          type: array
          minItems: 1
          maxItems: 50
          items:
            type: object
            required: [text]
            properties:
              title: {type: string}
              text: {type: string}
    budget: {tokens: 300000}
    steps:
      plan:
        role: planner
        input: "{{ input.question }}"
      read:
        role: reader
        for_each: "{{ input.documents }}"
        input:
          questions: "{{ [input.question] + steps.plan.output.sections | map(attribute='question') | list }}"
          source: {id: "S{{ index + 1 }}", text: "{{ item.text }}"}
        on_error: {use: null}  # the report lists it as unread
      sources:
        for_each: "{{ steps.read.output }}"
        value:
          id: "S{{ index + 1 }}"
          title: "{{ input.documents[index].title | default('Document ' ~ (index + 1)) }}"
          status: "{{ 'unread' if not item else 'relevant' if item.relevant else 'irrelevant' }}"
          claim: "{{ item.claim if item else '' }}"
          quotes: "{{ item.evidence | map(attribute='quote') | list if item else [] }}"
      relevant:
        value: "{{ steps.sources.output | selectattr('status', 'eq', 'relevant') | list }}"
      settle:
        role: judge
        when: "{{ steps.relevant.output | length > 1 }}"
        input:
          question: "{{ input.question }}"
          sources: "{{ steps.relevant.output }}"

      # Writers get only the checked quotes of the sources that were not set aside, so they cannot cite any other.
      trusted:
        run_if: always
        for_each: >-
          {{ steps.relevant.output
          | rejectattr('id', 'in', steps.settle.output.set_aside | default([]) | map(attribute='source') | list) | list }}
        value: {id: "{{ item.id }}", quotes: "{{ item.quotes }}"}
      write:
        role: writer
        for_each: "{{ steps.plan.output.sections if steps.trusted.output else [] }}"
        input:
          topic: "{{ input.question }}"
          section: "{{ item }}"
          sources: "{{ steps.trusted.output }}"
      material:
        run_if: always
        value:
          question: "{{ input.question }}"
          outline: "{{ steps.plan.output }}"
          sections: "{{ steps.write.output }}"
          sources: "{{ steps.sources.output }}"
          set_aside: "{{ steps.settle.output.set_aside | default([]) }}"
      assemble:
        role: assembler
        input: "{{ steps.material.output }}"
    output: "{{ steps.assemble.output }}"
