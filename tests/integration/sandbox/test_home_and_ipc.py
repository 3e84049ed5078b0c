"""HOME, and the ways in which a task's processes talk to one another."""

import os
import textwrap
from pathlib import Path

import pytest

from support.isolation import user_name
from support.servers import API, OTHER
from support.user import need


def python(user, source):
    user.commit({"program.py": textwrap.dedent(source)})
    return user.inside("python3 program.py")


def test_home_is_writable_in_the_usual_ways_and_private(user):
    user.inside(
        "mkdir -p ~/.cache/tool ~/.config/tool; mkdir ~/.lock; rmdir ~/.lock; flock ~/.flock true;"
        "echo new > ~/.gitconfig.tmp; mv ~/.gitconfig.tmp ~/.gitconfig; touch ~/.cache/a; mv ~/.cache/a ~/.config/tool;"
        "ln ~/.config/tool/a ~/b; cp /bin/true ~/t; ~/t; cp /bin/true /tmp/t; /tmp/t; touch /var/tmp/x"
    )
    user.inside("test ! -e ~/.cache; test ! -e /tmp/t")


def test_the_user_is_who_they_are_outside(user):
    name = user_name()
    said = user.inside("whoami; echo $USER; id -u; getent passwd $USER | cut -d: -f6; echo ~; umask", umask=0o027)
    assert said.split() == [name, name, str(os.getuid()), str(user.home), str(user.home), "0027"]


@pytest.mark.parametrize("started_by", ["user", "root"])
def test_ssh_finds_no_fault_with_ownership(user):
    done = user.ag("run", need("ssh"), "-TG", "example.test")
    assert "hostname example.test" in done.stdout
    assert "owner" not in done.stderr


def test_no_signal_is_ignored_or_blocked_whatever_the_daemons_starter_did(user):
    user.sh(f"trap '' INT TERM PIPE HUP CHLD; {user.program} ls")
    assert set(user.ag("run", "grep", "-E", "^Sig(Ign|Blk)", "/proc/self/status").stdout.split()[1::2]) == {"0" * 16}


def test_process_pools_and_shared_memory(user):
    source = """
        import multiprocessing
        from multiprocessing import shared_memory

        def mark(name):
            block = shared_memory.SharedMemory(name)
            block.buf[0] += 1

        if __name__ == "__main__":
            block = shared_memory.SharedMemory(create=True, size=1)
            for method in ("fork", "spawn", "forkserver"):
                with multiprocessing.get_context(method).Pool(2) as pool:
                    pool.apply(mark, [block.name])
            print(block.buf[0])
            block.unlink()
    """
    assert python(user, source) == "3"
    user.inside("ipcmk -M 4096 && ipcmk -Q && mkfifo /tmp/f && { echo x > /tmp/f & cat /tmp/f; } > /dev/stderr")


def test_sockets_of_every_local_kind(user):
    source = """
        import os, socket

        places = [(socket.AF_UNIX, a) for a in ("/tmp/s", os.path.expanduser("~/s"), "s", "\\0s")]
        for family, address in [*places, (socket.AF_INET, ("localhost", 3000)), (socket.AF_INET, ("0.0.0.0", 8080))]:
            server, client = socket.socket(family), socket.socket(family)
            server.bind(address)
            server.listen()
            client.connect(address)
            client.send(b"+")
            print(server.accept()[0].recv(1).decode(), end="")
        left, right = socket.socketpair()
        socket.send_fds(left, [b"+"], [1])
        print(socket.recv_fds(right, 1, 1)[0].decode(), socket.gethostbyname(socket.gethostname()))
    """
    assert python(user, source) == "+++++++ 127.0.0.1"


def test_nodes_spawn_sync(user):
    user.add_to_path(Path(need("node")).parent)
    source = "console.log(require('child_process').spawnSync('cat', {input: 'piped'}).stdout.toString())"
    assert user.ag("run", "node", "-e", source).stdout == "piped\n"


def test_nested_terminals(user):
    need("tmux")
    assert user.inside("script -qec 'script -qec tty /dev/null' /dev/null").endswith("/dev/pts/1")
    assert user.inside("tmux new -d 'tty > /tmp/name; tmux wait -S done' \\; wait done; cat /tmp/name") == "/dev/pts/0"


def test_gdb_and_strace_on_its_own_children(user):
    gdb = user.ag("run", need("gdb"), "-batch", "-ex", "starti", "-ex", "stepi", "-ex", "continue", "/bin/true")
    assert "exited normally" in gdb.stdout
    assert "randomization" not in gdb.stderr
    traced = user.ag("run", need("strace"), "-f", "-e", "trace=write", "sh", "-c", "/bin/echo traced; :")
    assert 'write(1, "traced\\n", 7' in traced.stderr


@pytest.mark.slow
def test_headless_chromium_under_playwright_trusts_the_tasks_ca(user, network):
    network()
    library = Path(need("playwright-core")).resolve().parent
    user.add_to_path(Path(need("playwright-core")).parent, Path(need("node")).parent)
    source = f"""
        const page = '<button onclick="this.textContent = 6 * 7">click</button>';
        const server = require('http').createServer(
            (_, reply) => reply.setHeader('content-type', 'text/html').end(page));
        server.listen(3000, async () => {{
            const browser = await require('{library}').chromium.launch({{executablePath: '{need("chromium")}'}});
            const tab = await browser.newPage();
            await tab.goto('http://localhost:3000/');
            await tab.click('button');
            await tab.screenshot({{path: 'shot.png'}});
            console.log(await tab.textContent('button'));
            for (const host of ['{API}', '{OTHER}'])
                console.log((await (await tab.goto(`https://${{host}}/`)).text()).trim());
            await browser.close();
            server.close();
        }});
    """
    assert user.ag("run", "--name=t", "node", "-e", source).stdout == "42\n" + "hello from the server\n" * 2
    assert "shot.png" in user.files_on("agentguard/t")
