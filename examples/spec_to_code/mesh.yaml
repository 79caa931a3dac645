name: spec_to_code

models:
  main:
    provider: openai-compatible
    model: ${LLM_MODEL:-llama3.2}
    base_url: ${LLM_BASE_URL:-http://localhost:11434/v1}
    api_key_env: ${LLM_API_KEY_ENV:-}  # the name of the variable that holds the key, if the server wants one
    max_output_tokens: ${LLM_MAX_TOKENS:-4096}
    temperature: 0
    timeout: 5m

roles:
  analyst:
    description: Lists what a specification requires.
    model: main
    prompt: List the specification's requirements, each as one short sentence that can be tested. Add none of your own.
    output: contracts:Requirements
  product_owner:
    description: Groups requirements into features.
    model: main
    prompt: Group the requirements into features. Give each feature a name and the behaviour that shows it works.
    output: contracts:Features
  data_designer:
    description: Designs the data model.
    model: main
    prompt: Design the entities that these features store. Name entities in PascalCase and fields in snake_case.
    output: contracts:DataModel
  api_designer:
    description: Designs the HTTP API.
    model: main
    prompt: >-
      Design the HTTP endpoints for these features. Also list the entities and errors that they rely on.
      Name entities in PascalCase, and fields and error codes in snake_case.
    output: contracts:Api
  error_designer:
    description: Designs the errors.
    model: main
    prompt: List the ways in which these features can fail, each with a snake_case code and an HTTP status.
    output: contracts:Errors
  programmer:
    description: Writes the code for a design.
    model: main
    prompt: >-
      Implement the design in Python, as a WSGI application named `app` in app.py that keeps its data in memory.
      Where `clashes` lists a disagreement, follow the design.
    output: contracts:Files
    timeout: 15m
  tester:
    description: Writes tests from the features.
    model: main
    prompt: >-
      Write pytest tests for the code, at least one for each feature, in files named test_*.py.
      Take what to expect from the features, and not from the code.
    output: contracts:Files
    timeout: 15m
  reviewer:
    description: Finds faults in code or tests.
    model: main
    prompt: >-
      Review the files in `output` against `input`. Wrong or missing behaviour is major, a security fault is critical,
      and style is minor. Say briefly what to change, and write no code. With nothing major or critical, say pass.
  saver:
    description: Writes the files under build/, and runs none of them.
    handler: saver:save
    timeout: 30s

workflows:
  design:
    description: Turn a specification into features, a data model, an API and its errors.
    input: &specification
      type: object
      required: [spec]
      properties:
        spec: {type: string, pattern: '\S'}
    steps:
      requirements:
        role: analyst
        input: "{{ input.spec }}"
      features:
        role: product_owner
        input: "{{ steps.requirements.output }}"

      # These three run at once.
      data:
        role: data_designer
        input: &features
          spec: "{{ input.spec }}"
          features: "{{ steps.features.output.features }}"
      api:
        role: api_designer
        input: *features
      errors:
        role: error_designer
        input: *features

      # In a clash the earlier part wins, so the API gives way on entities and errors.
      merged:
        value: >-
          {{ {'data': steps.data.output, 'errors': steps.errors.output, 'api': steps.api.output}
          | merge(by={'endpoints': ['method', 'path'], 'errors': 'code', '*': 'name'}, clashes='report') }}
    output:
      features: "{{ steps.features.output.features }}"
      design: "{{ steps.merged.output.value }}"
      clashes: "{{ steps.merged.output.clashes }}"

  spec_to_code:
    description: Design a service, write its code and tests, review both, and save them.
    input: *specification
    budget: {tokens: 300000}
    pinned:
      - The service uses only Python's standard library.
    steps:
      design:
        workflow: design
      code:
        role: programmer
        input: "{{ steps.design.output }}"
        review: {role: reviewer, max_rounds: 3}
      tests:
        role: tester
        input:
          features: "{{ steps.design.output.features }}"
          code: "{{ steps.code.output.files }}"
        review: {role: reviewer, max_rounds: 2}
      save:
        role: saver
        input:
          code: "{{ steps.code.output }}"
          tests: "{{ steps.tests.output }}"
    output:
      folder: "{{ steps.save.output.folder }}"
      files: "{{ steps.save.output.files }}"
      design: "{{ steps.design.output.design }}"
      clashes: "{{ steps.design.output.clashes }}"
