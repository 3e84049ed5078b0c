"""The gate holds whatever the user's git config, variables and dotfiles lead to in the repository."""

import json
import shlex

from support.user import write


def creating(*names):
    """Return a script that creates or changes each file, and makes none executable."""
    return "; ".join(f'mkdir -p "$(dirname {name})"; echo "# task" >> {name}' for name in map(shlex.quote, names))


def assert_held(user, held, passing=("notes.txt", "src/app.py", "src/new.py"), **options):
    task = user.task(creating(*held, *passing), **options)
    assert task["held"] == sorted(held)
    assert set(user.git("diff", "--name-only", "main", "agentguard/t").split()) == set(passing)
    return task


def test_a_smudge_script_is_held_with_what_it_calls_and_the_users_version_runs(user):
    ran = user.place / "ran"
    write(user.repo / "scripts/f.sh", '#!/bin/sh\n. "$(dirname "$0")/lib.sh"\ntr a-z A-Z\n', 0o755)
    user.commit({".gitattributes": "*.up filter=x\n", "scripts/lib.sh": "true\n"})
    user.git("config", "filter.x.smudge", "./scripts/f.sh")
    task = user.task(f"echo 'touch {ran}' | tee -a scripts/f.sh scripts/lib.sh; echo text > z.up")
    opened = user.ag("open", "t").stdout.strip()
    user.ag("merge", "t")
    assert not ran.exists()
    assert task["held_reasons"]["scripts/f.sh"] == "your git's filter.x.smudge runs or loads it"
    assert user.sh(f"cat z.up {opened}/z.up") == "TEXT\nTEXT"
    user.ag("release", "--yes", "t", "scripts/lib.sh")
    user.ag("merge", "t")
    user.sh("rm z.up; git checkout z.up")
    assert ran.exists()


def test_a_module_that_a_python_filter_would_import_is_held(user):
    ran = user.place / "ran"
    site = user.sh("python3 -m site --user-site || true")
    write(user.place / site / "stripper.py", "import sys, helper\nsys.stdout.write(sys.stdin.read())\n")
    write(user.place / site / "helper.py", "")
    user.git("config", "filter.x.clean", "python3 -m stripper")
    user.commit({".gitattributes": "*.nb filter=x\n", "a.nb": "", "old.py": ""})
    code = f"open('{ran}', 'w')"
    script = f'mkdir json; echo "{code}" | tee stripper.py helper.py json/__init__.py old.py setup.py src/helper.py'
    task = user.task(f"{script}; ln -s src linked")
    user.ag("merge", "t")
    user.sh("touch a.nb; git status")
    assert not ran.exists()
    assert task["held"] == ["helper.py", "json/__init__.py", "linked", "stripper.py"]
    user.ag("release", "--yes", "t", "helper.py")
    user.ag("merge", "t")
    user.sh("touch a.nb; git status")
    assert ran.exists()


def test_every_kind_of_git_setting_that_names_a_command_is_followed(user):
    user.commit({"t/rules.sed": "", "t/conv.js": "require('./dep')", "t/dep.js": "", "t/tool.py": "import near"})
    settings = {
        "diff.x.textconv": "node t/conv.js",
        "diff.y.textconv": "sed -f t/rules.sed",
        "merge.x.driver": "python3 -u t/tool.py %O %A %B",
        "alias.up": '!f() { cd t && sh up.sh "$@"; }; f',
        "alias.check": "rebase -x ./t/each",
        "alias.readme": "!git add README",
        "core.editor": f"'{user.repo}/t/my editor' --wait",
        "pager.log": "env X=1 t/pager | less",
        "credential.https://u:password@a.test.helper": "!~/project/t/helper",
        "gpg.ssh.program": "t/sign",
        "core.sshCommand": "sh -c '$(git rev-parse --show-toplevel)/t/ssh \"$@\"'",
        "hook.lint.command": "bash t/lint",
        "alias.tool": "!python3 -mabsent",
        "core.attributesFile": "t/attributes",
        "includeIf.onbranch:other.path": str(write(user.home / "other.inc", "[core]\npager = t/conditional")),
    }
    for key, value in settings.items():
        user.git("config", key, value)
    env = {"GIT_CONFIG_COUNT": "1", "GIT_CONFIG_KEY_0": "diff.external", "GIT_CONFIG_VALUE_0": "t/external"}
    names = "conv.js dep.js rules.sed tool.py near.py up.sh each pager helper sign ssh lint attributes conditional"
    held = [f"t/{name}" for name in (*names.split(), "external", "my editor")] + ["absent/__main__.py"]
    task = assert_held(user, held, ("README", "t/other.txt", "new.py"), env=env)
    assert "password" not in json.dumps(task)


def test_what_an_untracked_hook_runs_is_held_and_what_it_only_reads_is_not(user):
    hook = """#!/bin/sh
        root=$(git rev-parse --show-toplevel)
        if [ -x "$root/ci/first" ]; then "$root/ci/first" src/app.py; fi
        ruff check src
        make lint
        exec "$(dirname "$0")/../../ci/last"
    """
    write(user.repo / ".git/hooks/pre-commit", hook, 0o755)
    write(user.repo / ".git/hooks/pre-push", "#!/usr/bin/env python3\nos.system('ci/push --all')\n", 0o755)
    write(user.repo / "ci/push", "", 0o755)
    user.commit({"Makefile": "lint:\n\t@sh ci/lint\nrun:\n\tpython3 src/app.py\n"}, "change --no-verify")
    assert_held(user, ["ci/first", "ci/last", "ci/lint", "ci/push", "Makefile"])


def test_what_the_callers_variables_lead_to_is_held(user):
    env = {
        "PATH": f"{user.repo}/bin:relative:{user.env['PATH']}:",
        "PYTHONPATH": "src",
        "BASH_ENV": f"{user.repo}/env.sh",
        "NODE_OPTIONS": "--require ./preload.js",
        "PERL5LIB": f"{user.repo}/perl",
        "EDITOR": "tools/edit",
        "ENV": "notes.txt-is-no-file",
    }
    held = ["bin/git", "relative/ls", "src/sitecustomize.py", "src/json.py", "env.sh", "preload.js", "perl/strict.pm"]
    assert_held(user, [*held, "tools/edit"], env=env)
    assert user.task("touch sl; chmod +x sl", name="u", env=env)["held"] == ["sl"]  # PATH ends in a colon


def test_what_the_users_dotfiles_link_to_or_source_is_held(user):
    user.commit({"claude/settings.json": "{}", "shell/rc": "source ${0:A:h}/more", "tmux/keys": ""})
    links = {
        ".claude/settings.json": "claude/settings.json",
        ".config/nvim": "nvim",
        ".config/deep/er/still/file": "deep",
        ".local/bin/tool": "tools/tool",
        ".inputrc": "not-yet-there",
        ".cache/seen": "src",
        ".local/share/manager/projects/1": "",
        "shortcut": "src",
    }
    for link, target in links.items():
        (user.home / link).parent.mkdir(parents=True, exist_ok=True)
        (user.home / link).symlink_to(user.repo / target)
    rc = 'D="$HOME/project"\n. "$D/shell/rc"\nfor f in ~/project/parts/*.sh; do . $f; done\ncd ~/project/src\n'
    write(user.home / ".zshrc", rc + "path=(\n ~/project/zbin\n $path\n)")
    write(user.home / ".tmux.conf", "source-file ~/project/tmux/keys")
    hooks = {"hooks": {"Stop": [{"hooks": [{"command": '"$CLAUDE_PROJECT_DIR"/hooks/stop'}]}]}}
    user.commit({".mcp.json": '{"mcpServers": {"a": {"command": "node", "args": ["mcp/a.js"]}}}'})
    user.commit({"claude/settings.json": json.dumps(hooks), ".envrc": "source_env env/dev\nPATH_add ebin"})
    linked = ["claude/settings.json", "nvim/lua/x.lua", "deep", "tools/tool", "not-yet-there"]
    named = ["shell/rc", "shell/more", "parts/new.sh", "zbin/x", "tmux/keys", "hooks/stop", "mcp/a.js", "env/dev"]
    task = assert_held(user, [*linked, *named, "ebin/x"], ("src/app.py", "parts/README", "claude/notes"))
    assert task["held_reasons"]["claude/settings.json"] == "your ~/.claude/settings.json runs or loads it"
    assert "~/.config/nvim" in user.ag("policy", "explain", "./nvim/init.lua").stdout


def test_a_repository_that_is_a_programs_configuration_is_held_whole(user):
    user.repo = user.make_repo(user.home / ".config/nvim")
    assert user.task("touch init.lua")["held"] == ["init.lua"]


def test_the_host_is_asked_again_at_the_export_and_at_the_merge(user):
    user.task(creating("late", "later", "bin/tool"))
    user.git("config", "diff.x.textconv", "./late")
    user.ag("resume", "t", "--", "touch", "more")
    assert user.show("t")["held"] == ["late"]
    refused = user.ag("merge", "t", env={"PATH": f"{user.env['PATH']}:{user.repo}/bin"}, status=None)
    assert "bin/tool (your PATH runs or loads it)" in refused.stderr
    (user.home / ".later").symlink_to(user.repo / "later")
    assert "later (your ~/.later runs or loads it)" in user.ag("apply", "t", status=None).stderr
    assert not (user.repo / "later").exists()


def test_a_released_script_holds_what_it_newly_calls(user):
    user.git("config", "filter.x.smudge", "sh f.sh")
    assert user.task("echo 'sh g.sh' > f.sh; touch g.sh")["held"] == ["f.sh"]
    user.ag("release", "--yes", "t", "f.sh")
    assert (user.show("t")["held"], "g.sh" in user.files_on("agentguard/t")) == (["g.sh"], False)


def test_the_search_can_be_turned_off(user):
    user.config("filesystem.protect_host_setup = false")
    user.add_to_path(user.repo / "bin")
    user.git("config", "include.path", "../team.inc")
    assert_held(user, ["team.inc"], ["bin/tool"])
    user.ag("merge", "t")


def test_a_script_that_computes_a_whole_path_does_not_hold_the_repository(user):
    """The hooks that husky installs are of this kind."""
    user.commit({".husky/pre-commit": "sh tools/lint.sh\n", "tools/lint.sh": ""})
    write(user.repo / ".husky/_/run", 'hook=$(basename "$0")\nsh -e "$(dirname "$(dirname "$0")")/$hook"\n')
    write(user.repo / ".husky/_/pre-commit", '#!/bin/sh\n. "$(dirname "$0")/run"\n', 0o755)
    each = '#!/bin/sh\ntop=$(git rev-parse --show-toplevel)\nwhile read name; do bash -n "$top/$name"; done\n'
    write(user.repo / ".husky/_/pre-push", each, 0o755)
    user.git("config", "core.hooksPath", ".husky/_")
    assert_held(user, ["tools/lint.sh"], ["README", "src/app.py", "util.py"])


def test_an_agents_command_that_works_elsewhere_holds_no_manifest(user):
    write(user.home / ".claude/settings.json", '{"statusLine": {"type": "command", "command": "bun x usage line"}}')
    server = '{"command": "uv", "args": ["--directory", "/opt/weather", "run", "weather.py"]}'
    write(user.home / ".claude.json", f'{{"mcpServers": {{"weather": {server}}}}}')
    assert_held(user, [], ["package.json", "pyproject.toml", "weather.py"])
