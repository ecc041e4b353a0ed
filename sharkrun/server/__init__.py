"""An HTTP server in front of `Backend`s, each one engine, or a cluster's replicas.

The modules here handle what every protocol shares:

    listener     the socket, signals and shutdown
    connections  how many stay open, and for how long
    guard        API keys and web origins
    app          the table of routes
    endpoint     a POST's life: its `body`, `admission`, its handler, and the response
    request_log  its line in the log
    models/      which backend a request's `model` names, and loading it on demand
    handler      what a route's handler is given and returns. It runs on one of the `lanes`
    backend      a model, and `metrics` about it
    adapters     the routes that load and unload LoRA adapters
    sse          server-sent events and keep-alives
    blocks       a chat whose reply is a list of blocks, and whose messages come from a `history`

Each protocol has a folder of handlers (`openai/`, `responses/`, `anthropic/`), and `page/` holds
the chat page's files.
docs/adding-a-route.md has a worked example.
"""
