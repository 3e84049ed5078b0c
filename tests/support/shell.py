"""A task that runs one line after another, so that a test can act between them."""


class Shell:
    def __init__(self, user, *flags, name="t"):
        self._user = user
        self._process = user.start("run", "--name", name, *flags, "sh", text=True, bufsize=1)

    def begin(self, line):
        self._user.need_programs_in([line])
        self._process.stdin.write(f'out=$({{ {line}\n}} 2>&1); echo "$? $(echo $out | tr -d "\\r")"\n')

    def result(self):
        status, _, said = self._process.stdout.readline().strip().partition(" ")
        return int(status), said

    def run(self, line):
        self.begin(line)
        return self.result()

    def end(self):
        return self._process.communicate()[1]
