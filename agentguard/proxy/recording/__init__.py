"""Recording a task's HTTP exchanges, and serving them again with no network.

An *exchange* is a request and its answer, as the sandbox saw them. Each message that a client sends on a
WebSocket is one too: its answer is what the server sent before the client's next. The *veil* takes secrets
out of both. A request is *matched* by what is left once its volatile ids and times are taken out as well.
"""
