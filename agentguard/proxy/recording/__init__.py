"""Records a task's HTTP exchanges, and replays them with no network.

An *exchange* is a request and its response, as the sandbox saw them. Each message that a client sends on a WebSocket is
one too: its response is what the server sent before the client's next. The *redactor* takes secrets out of both. A
request is *matched* by what is left once its volatile ids and times are taken out as well.
"""
