name: support

roles:
  classifier:
    description: Names the intent by a vote among the most similar past tickets.
    handler: classifier:Classifier
    timeout: 30s
  retriever:
    description: Finds the help articles that fit the ticket.
    handler: retriever:Retriever
    timeout: 30s
  drafter:
    description: Assembles a reply from the articles' sentences, and cites them.
    handler: drafter:draft
    timeout: 30s
  compliance:
    description: Checks the draft, and withholds one that breaks a rule.
    handler: compliance:check
    timeout: 30s

workflows:
  triage:
    description: Classify a ticket, answer it from the help centre, and mark it for a person when in doubt.
    input:
      type: object
      required: [text]
      properties:
        text: {type: string, pattern: '\S'}
    steps:
      classify:
        role: classifier
        input: {text: "{{ input.text }}"}
      retrieve:
        role: retriever
        input: {text: "{{ input.text }}"}
      draft:
        role: drafter
        input:
          text: "{{ input.text }}"
          articles: "{{ steps.retrieve.output.articles }}"
      check:
        role: compliance
        input:
          reply: "{{ steps.draft.output.reply }}"
          articles: "{{ steps.retrieve.output.articles }}"
      doubts:
        value: >-
          {{ (['nothing in the ticket was recognised'] if not steps.classify.output.recognised
          else ['the intent is uncertain'] if steps.classify.confidence < 0.5 else [])
          + ([] if steps.retrieve.output.articles else ['no help article fits'])
          + (steps.check.output.findings | map(attribute='message') | list) }}
    output:
      intent: "{{ steps.classify.output.label }}"
      confidence: "{{ steps.classify.confidence }}"
      reply: "{{ steps.check.output.reply }}"
      articles: "{{ steps.check.output.cited }}"
      needs_human: "{{ steps.doubts.output | length > 0 }}"
      reasons: "{{ steps.doubts.output }}"
