import pytest

from harness.container import Container


@pytest.fixture
def box(bare_lab):
    (container := Container(bare_lab)).boot()
    container.do("for name in ada bob; do useradd --create-home $name; done; mkdir -m 777 '/srv/a b%n'")
    yield container
    tags = "-t harvester-agent -t harvester-coordinator -t harvester-upgrade"
    print(container.do(f"journalctl --no-pager -o cat {tags} | tail -60"))
