import pytest

from agentguard.sandbox.mounts.foreign_programs import windows_drives


@pytest.mark.parametrize(
    ("row", "drives"),
    [
        (r"C:\134 /mnt/c 9p rw,noatime,aname=drvfs;path=C:\;uid=1000 0 0", ["/mnt/c"]),
        (r"drvfs /mnt/my\040drive 9p rw,dirsync,aname=drvfs;path=D:\ 0 0", ["/mnt/my drive"]),
        ("C: /c drvfs rw,noatime 0 0", ["/c"]),
        ("drvfsC0 /mnt/c virtiofs rw 0 0", ["/mnt/c"]),
        (r"\134\134nas\134share /mnt/nas 9p rw,aname=drvfs;path=UNC 0 0", ["/mnt/nas"]),
        ("drivers /usr/lib/wsl/drivers 9p ro,aname=drivers 0 0", []),
        ("nas:/home /home nfs4 rw 0 0", []),
    ],
)
def test_windows_drives(row, drives):
    assert windows_drives(f"/dev/sdc / ext4 rw 0 0\n{row}\n") == drives
