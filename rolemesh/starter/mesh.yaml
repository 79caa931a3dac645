name: starter

roles:                                # each gets its own queue and workers
  splitter:
    handler: roles:split              # module:name, beside this file
  scorer:
    handler: roles:score
    timeout: 30s
    retries: 2

workflows:
  digest:
    input:                            # a JSON Schema
      type: object
      required: [text]
      properties:
        text: {type: string}
    steps:
      sentences:
        role: splitter                # its input is the run's input
      scores:
        role: scorer
        for_each: "{{ steps.sentences.output }}"     # mentioning a step waits for it
        input: {sentence: "{{ item }}", text: "{{ input.text }}"}
    output:
      key_sentence: "{{ (steps.scores.output | max(attribute='score')).sentence }}"
      sentences: "{{ steps.sentences.output | length }}"
