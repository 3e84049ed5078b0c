"""What an approval says of an API write."""

import pytest

from agentguard.policy.api_effects import describe
from agentguard.policy.hosts import Target
from agentguard.policy.requests import RequestFacts


@pytest.mark.parametrize(
    ("methods", "path", "said"),
    [
        ("PUT", "/repos/ada/app/pulls/7/merge", "In ada/app, going by its path, it merges pull request 7."),
        ("DELETE", "/api/v3/repos/ada/app", "deletes the repository"),
        ("POST", "/api/v4/projects/ada%2Fapp/merge_requests", "In ada/app, going by its path, it opens a merge"),
        ("POST", "/graphql", "may change something"),
        ("POST DELETE", "/repos/ada/app/issues", "may change something"),
        ("DELETE", "/repos/ada/app/git/refs/../../../other", "may change something"),
        ("DELETE", "/repos/ada/app/releases/%252e%252e", "may change something"),
    ],
)
def test_only_an_unambiguous_request_is_described(methods, path, said):
    assert said in describe(RequestFacts(Target("api.example.test", 443), True, tuple(methods.split()), path))
