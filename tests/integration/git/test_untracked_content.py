"""`.env` files, and data that other tools keep outside git's objects, are in a task or are named."""

import json

from support.user import secret, write


def test_a_dotenv_is_named_once_explained_and_offered_without_its_secrets(user):
    key, password = user.env.setdefault("API_KEY", secret()), secret()
    user.commit({".gitignore": ".env*\n/data\n", ".dvc/config": "", "data.dvc": "outs:\n- path: data\n"})
    write(user.repo / ".env", f"PORT=8080\nSERVICE={key}\nDB=postgres://app:{password}@localhost/app # {password}\n")
    (user.repo / ".env.local").symlink_to(write(user.home / "elsewhere", "WORD=private\n"))
    write(user.repo / "data/set", "")
    (user.repo / ".git/annex/objects").mkdir(parents=True)

    def explained(path=".env"):
        answer = json.loads(user.ag("policy", "explain", path, "--json").stdout)
        return answer["action"], answer["fix"].partition(" brings")[0]

    said = user.ag("run", "--name=t", "test", "!", "-e", ".env").stderr
    assert "Left out .env: git ignores it, and it may hold secrets. Fix: --carry .env brings it as it is" in said
    assert {item["what"]: item["fix"][:12] for item in user.show("t")["left_out"]} == {
        ".env": "--carry .env",
        ".env.local": "--carry .env",
        "data": "--carry data",
        "the content of git-annex's files": "copy what it",
    }
    said = user.ag("run", "sh", "-c", "echo cnVudGltZTogU0VSVklDRSBpcyB1bnNldA== | base64 -d; exit 3", status=3).stderr
    assert "Left out" not in said
    assert "likely cause: it lacked .env: git ignores it" in said  # its output has the name of a variable there
    assert explained() == ("hidden", "--carry .env")
    assert explained(write(user.repo / ".envrc", "").name)[0] == "hidden"

    user.config('filesystem.dotenv = "redacted"\ncredentials.API_KEY = { hosts = ["a.test"], source = "env:API_KEY" }')
    done = user.ag(
        "run", "sh", "-ec", '. ./.env; test "$SERVICE" = "$API_KEY"; echo $PORT $DB; cat .env*; echo >> .env'
    )
    assert done.stdout.startswith("8080 postgres://app@localhost/app\n")
    assert not any(word in done.stdout + done.stderr for word in (key, password, "private"))
    assert "Left out DB of .env: what may be a secret is blank" in done.stderr
    assert (explained(), user.branches()) == (("private", ""), [])
