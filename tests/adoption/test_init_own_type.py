"""A type of the user's own gets `init` and `doctor` from its traits alone."""

OWN_TYPE = """
    from typing import Literal

    from seamkit.spi import Service, ServiceConfig, Traits
    from seamkit.spi.service import fine


    class Config(ServiceConfig):
        version: Literal["1", "2"] = "1"
        password: str | None = None
        streams: tuple[str, ...] = ()


    class Bus(Service[Config]):
        config_class = Config
        code = "BUS"
        dedicated_keys = ("password",)
        traits = Traits(
            images="busd",
            schemes={"bus": 4222},
            image_login={"BUS_PASSWORD": "password"},
            nix_packages=("busd_{version}",),
            proposer="own_bus:propose",
            adviser="own_bus:advise",
        )

        def variables(self, host, port, secret):
            return {"URL": f"bus://{host}:{port}"}

        def probe(self, server):
            return "2.4"

        def lease(self, request):
            raise NotImplementedError

        def check_bridge(self, server, workers):
            yield fine(self.key, f"has room for {workers} workers")


    def propose(draft):
        for found, where in draft.facts.files.search("stream=(.+)", draft.facts.files.tests):
            draft.set("streams", [found[1]], where)
        return [draft]


    def advise(key, files):
        yield fine(key, f"{len(files.tests)} test file")
"""


def test_init_and_doctor_serve_it(init, seamkit, project):
    files = {
        "own_bus.py": OWN_TYPE,
        "compose.yaml": "services: {a: {image: 'busd:2.4', environment: {BUS_PASSWORD: open}}}",
        "test_events.py": "url = os.getenv('EVENTS', 'bus://localhost')  # stream=orders",
    }
    table, _ = init(files, "--service", "own_bus:Bus", "--flake")
    assert table["services"] == {
        "bus": {
            "type": "own_bus:Bus",
            "version": "2",
            "server": "dedicated",
            "password": "open",
            "streams": ["orders"],
            "export": {"EVENTS": "{url}"},
        }
    }
    assert "busd_2" in (project.root / "flake.nix").read_text()

    project.configure('[tool.seamkit.services.bus]\ntype = "own_bus:Bus"')
    status, output = seamkit("doctor", "-n", 3, env={"SEAMKIT_BUS_URL": "bus://127.0.0.1:1"})
    assert status == 0, output
    assert "bus: has room for 3 workers" in output
    assert "bus: 1 test file" in output
