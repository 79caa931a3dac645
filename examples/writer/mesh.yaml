name: writer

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
  writer:
    description: Writes a short text from a brief.
    model: main
    prompt: Write the text that the brief asks for, for its audience. Give only the text.
  reviewer:
    description: Finds faults, and never writes the text itself.
    model: main
    prompt: >-
      Review `output` against the brief in `input`. A claim that the facts do not support, or a fact that is left out,
      is major. Wording is minor. Say briefly what to change, and do not rewrite. With nothing major, say pass.

workflows:
  write:
    description: Write a text, and revise it until the reviewer passes it.
    input:
      type: object
      required: [brief, facts]
      properties:
        brief: {type: string, pattern: '\S'}
        audience: {type: string}
        facts: {type: array, items: {type: string}}
    budget: {tokens: 50000}
    pinned:  # both roles get these word for word
      - The text states only the facts that were given.
      - The text has at most 150 words.
    steps:
      draft:
        role: writer
        review: {role: reviewer, max_rounds: 3}
        on_error: fail  # or `human`, to let a person decide on a text that did not pass
    output:
      text: "{{ steps.draft.output }}"
