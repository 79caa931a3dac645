# The stored runs were made under this file. Its prompts, tools and types decide the keys of their journals.
name: shop
instructions: Be brief.
archive: {url: "${ARCHIVE_URL:-/srv/shop/archive}", after: "${ARCHIVE_AFTER:-1h}"}
models:
  chat: {model: scripted, base_url: "${MODEL_URL:-http://127.0.0.1:9/v1}", max_output_tokens: 200}
tools:
  look_up: {handler: roles:look_up, effect: read}
  refund: {handler: roles:refund, approval: none}
  notify: {handler: roles:notify, approval: {expires: 1d}}
memories:
  notes: {description: What a customer prefers., scope: "{{ metadata.customer }}"}
roles:
  clerk:
    model: chat
    prompt: You are the clerk. Do what the order says.
    tools: [look_up, refund, notify]
    delegates: [payer]
    memory: {turns: 1, summary_model: chat, read: [notes], write: [notes]}
    backoff: 10ms
  payer:
    model: chat
    description: Pays money back.
    prompt: You are the payer. Do what the order says.
    output: roles:Receipt
    tools: [refund, notify]
    backoff: 10ms
  desk:
    handler: roles:desk
    tools: [refund, notify]
    delegates: [payer]
    backoff: 10ms
workflows:
  clerk:
    deadline: 2d
    budget: {tokens: 50000}
    pinned: [Refund no more than was paid.]
    steps:
      serve: {role: clerk, queue_timeout: 1d}
    output: "{{ steps.serve.output }}"
  desk:
    steps:
      serve: {role: desk}
    output: "{{ steps.serve.output }}"
  cached:
    steps:
      serve: {role: desk, cache: 1d}
    output: "{{ steps.serve.output }}"
  batch:
    steps:
      orders: {workflow: desk, for_each: "{{ input }}"}
      check: {human: {question: "Close the batch?", output: {type: string}}, input: "{{ steps.orders.output }}"}
    output: {orders: "{{ steps.orders.output }}", check: "{{ steps.check.output }}"}
