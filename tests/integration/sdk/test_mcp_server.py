"""`agentguard mcp`, driven by the official client."""

import asyncio
import base64
import contextlib
import json
import re
import sys

import pytest
from mcp import Client, StdioServerParameters

from support import isolation
from support.sdk import activate_environment
from support.servers import API, OTHER
from support.user import SYSTEM_PATH, need, wait_for


@contextlib.asynccontextmanager
async def connected(user, *args):
    async with Client(StdioServerParameters(command=user.program, args=args, env=user.env, cwd=user.repo)) as client:

        async def call(tool, **arguments):
            """The result, or an error's text."""
            result = await client.call_tool(tool, arguments)
            return result.content[0].text if result.is_error else result.structured_content

        yield client, call


def test_a_family_of_many_steps_ends_on_a_branch_with_the_manuals_settings(user):
    (settings,) = re.findall(r"(?s)```json\n(.*?)```", (isolation.CHECKOUT / "docs/mcp.md").read_text())
    args = json.loads(settings)["mcpServers"]["sandbox"]["args"]
    user.commit({"total.py": "def total(rows):\n    return len(rows)\n"})
    check = "python3 -Bc 'from total import total; assert total([2, 3]) == 5'"

    async def job():
        async with connected(user, *args) as (_, call):
            assert "total.py" in [one["name"] for one in (await call("list_files"))["entries"]]
            assert "AssertionError" in (await call("exec", command=check))["stderr"]
            source = (await call("read_file", path="total.py"))["content"]
            await call("write_file", path="total.py", content=source.replace("len", "sum"))
            assert (await call("exec", command=check))["exit_code"] == 0
            await call("run_python", code="import sys; sys.dont_write_bytecode = True; from total import total")
            done = await call("run_python", code="n = total(range(5)); open('.envrc', 'w').write(str(n)); eval('n')")
            assert (done["value"], done["variables"]["n"]["type"]) == ("10", "int")
            assert done["warnings"][0]["kind"] == "dynamic"

    asyncio.run(job())
    (task,) = user.tasks()
    task = user.wait(task["name"])
    assert ("sum(rows)" in user.git("show", f"{task['branch']}:total.py"), task["held"]) == (True, [".envrc"])
    assert "len(rows)" in (user.repo / "total.py").read_text()


def test_no_tool_touches_the_policy_and_every_failure_is_told_to_the_model(user, serve):
    need("curl", SYSTEM_PATH)
    address = serve().address
    user.config(f'network.resolve = {{ "{API}:80" = "{address}", "{OTHER}:80" = "{address}" }}')

    async def job():
        async with connected(user, "mcp", "--allow", API) as (client, call):
            assert {one.name: set(one.input_schema["properties"]) for one in (await client.list_tools()).tools} == {
                "exec": {"command", "timeout", "input", "cwd", "max_output"},
                "run_python": {"code", "timeout"},
                "run_code": {"code", "language", "timeout"},
                "run_wasm": {"module", "args", "input", "read", "write", "fuel", "memory", "timeout"},
                "read_file": {"path", "offset", "length"},
                "write_file": {"path", "content", "encoding"},
                "list_files": {"path", "offset"},
                "reset": set(),
            }
            assert (user.tasks(), await call("reset")) == ([], {"ended": None})
            for host, status in ((API, 0), (OTHER, 22)):
                assert (await call("exec", command=f"curl -f http://{host}/", allow=[host]))["exit_code"] == status

            assert "No such file" in await call("read_file", path="absent")
            assert "not base64" in await call("write_file", path="a", content="?", encoding="base64")
            assert "above 0" in await call("exec", command="true", timeout=-1)
            assert (await call("exec", command="sleep 100", timeout=0.1))["timed_out"]
            assert (await call("exec", command=r"seq 100000; touch $(printf '\377')"))["truncated"]
            assert [one["name"] for one in (await call("list_files"))["entries"]] == ["?"]
            await call(
                "write_file", path="a", content=(binary := base64.b64encode(b"\xff\0").decode()), encoding="base64"
            )
            assert (await call("read_file", path="a"))["content"] == binary
            await call("write_file", path="a", content="aéb")
            pieces = [await call("read_file", path="a", offset=at, length=2) for at in (0, 1, 3)]
            assert [(one["content"], one["next_offset"]) for one in pieces] == [("a", 1), ("é", 3), ("b", None)]

            user.ag("stop", user.tasks()[0]["name"])
            assert "`reset` gives a new one" in await call("list_files")
            assert (await call("reset"))["ended"]["ended_by"] == "stop"
            assert (await call("list_files"))["total"] == 0

    asyncio.run(job())
    wait_for(lambda: not user.tasks())
    user.assert_nothing_left()


@pytest.mark.slow
def test_a_plot_comes_as_an_image_and_javascript_and_a_module_run(user):
    need("node", SYSTEM_PATH)
    activate_environment(user)

    async def job():
        async with connected(user, "mcp") as (client, call):
            code = "import matplotlib.pyplot as plt; plt.plot([1, 2]); [{'a': 1}]"
            done = await client.call_tool("run_python", {"code": code})
            text, image = done.content
            assert (image.mime_type, base64.b64decode(image.data)[:4]) == ("image/png", b"\x89PNG")
            table, plot = json.loads(text.text)["results"]
            assert (table["json"]["data"], plot["image"], done.structured_content["truncated"]) == ([[1]], 1, False)

            await call("run_code", code="let x = 20", language="javascript")
            assert (await call("run_code", code="x + 1", language="javascript"))["value"] == "21"
            endless = '(module (func (export "_start") (loop (br 0))))'
            assert (await call("run_wasm", module=endless, fuel=99, read=["."]))["error"]["type"] == "OutOfFuel"
            assert "No such file" in await call("run_wasm", module="absent.wasm")

    asyncio.run(job())


def test_without_the_extra_it_says_what_to_install(user):
    script = "import sys; sys.modules['mcp'] = None; from agentguard.cli.main import main; sys.exit(main())"
    assert ".[mcp]" in user.call(sys.executable, "-c", script, "mcp", status=125).stderr
