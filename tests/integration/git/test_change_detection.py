"""Changes that a file's size and times do not show still come out."""

from support import hosts
from support.user import need

MAPPED = "import mmap; f = open('README', 'r+b'); m = mmap.mmap(f.fileno(), 0); m[:1] = m[:1].upper()"
CHANGES = {
    "the same size and times": "cp -p src/app.py ~; echo \"print('ppa')\" > src/app.py; touch -r ~/app.py src/app.py",
    "through a mapping": f'python3 -c "{MAPPED}"',
    "a mode": "chmod +x src/app.py",
    "a removal": "rm src/app.py",
    "a rename": "mv README READ",
    "only a commit": "git commit -q --allow-empty -m one",
}


def test_each_kind_of_change_comes_out(user):
    need("python3", user.env["PATH"])
    assert user.task("cat README; git log", name="none")["branch"] is None
    commits = {name: user.task(script, name=f"t{n}")["commits"] for n, (name, script) in enumerate(CHANGES.items())}
    assert commits == dict.fromkeys(CHANGES, 1)


def test_an_edit_through_a_mapping_comes_out_of_a_data_directory_on_tmpfs(user):
    """git reads a file again only if it is as new as the index, which a spare's files and these are not."""
    need("python3", user.env["PATH"])
    user.data.mkdir(parents=True)
    inside = 'touch -d 2001-01-01 README; git status --short; python3 -c "$0"'
    script = f'{user.program} run --name=t sh -ec "$1" "$2"; {user.program} daemon stop'
    user.call(*hosts.with_root("--tmpfs", user.data), "sh", "-ec", script, "sh", inside, MAPPED)
    assert user.git("show", "agentguard/t:README") == "Hello"
