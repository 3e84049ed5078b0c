from agentguard.daemon.planning.task_image import TaskImage
from agentguard.sandbox.images.store import StoredImage
from agentguard.sandbox.spec import ImageRoot


def test_no_variable_leads_a_tool_to_write_in_the_image(place):
    env = {"GOPATH": "/go", "CARGO_HOME": "/cargo", "RUSTUP_HOME": "/rustup", "GEM_HOME": "/gems", "GEM_PATH": "/more"}
    image = TaskImage("dev", StoredImage(digest="", name="dev", env=env), ImageRoot("", str(place)))
    found = {name: value for name, value in image.variables().items() if name in env}
    assert found == {"RUSTUP_HOME": "/rustup", "GEM_HOME": "/tmp/gems", "GEM_PATH": "/gems:/more"}
