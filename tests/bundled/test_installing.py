import os
import subprocess
import sys

from tests.support.plugins import write_plugin
from tests.support.traffic import bundled_server


def command(home, *words):
    environment = {**os.environ, "MEMSCOPE_HOME": str(home)}
    done = subprocess.run(
        [sys.executable, "-m", "memscope_mcp", *words], env=environment, input="", capture_output=True, text=True
    )
    return done.returncode, done.stdout + done.stderr


def test_the_commands(tmp_path):
    path = tmp_path / "plugins" / "netcap.py"
    assert [line.partition(": ")[0] for line in command(tmp_path, "list-plugins")[1].splitlines()] == [
        "il2cpp",
        "mono",
        "netcap",
    ]
    assert command(tmp_path, "install-plugin", "netcap") == (0, f"installed netcap -> {path}\n")
    path.write_text("# mine")
    status, text = command(tmp_path, "install-plugin", "netcap")
    assert (status, text.startswith("error:"), str(path) in text, path.read_text()) == (1, True, True, "# mine")
    assert command(tmp_path, "install-plugin", "netcap", "--force")[0] == 0
    assert len(path.read_text().splitlines()) < 10
    status, text = command(tmp_path, "install-plugin", "../x")
    assert (status, "il2cpp, mono, netcap" in text) == (1, True)


def test_all_fit_the_instructions(bundled):
    assert bundled.lua("return getLoadedExtensions()")[7:] == ["il2cpp", "mono", "netcap"]
    text = bundled.client.instructions
    assert (len(text.encode()) <= 2048, "startCapture" in text, "readIL2CppString" in text) == (True, True, True)
    assert "mono!Game.Player.Local->health" in text


def test_help_names_those_that_are_not_installed(shared_server):
    for subject, name in (("", "netcap"), ("", "il2cpp"), ("NETCAP", "netcap"), ("unity", "il2cpp")):
        assert f"memscope-mcp install-plugin {name}" in shared_server.lua(f"return help('{subject}')")


def test_help_covers_them(bundled):
    assert "not installed" not in bundled.lua("return help()")
    assert 'readIL2CppArray(address, type="ptr", limit=50)' in bundled.lua("return help('il2cpp')")
    assert 'getStream(socket, direction="recv")' in bundled.lua("return help('netcap')")
    assert "Did you mean 'readPackets'" in bundled.lua("return help('readPakets')")


def test_another_plugin_keeps_the_name_export_pcap(tmp_path):
    for file in ("a", "z"):  # loaded before netcap, and after it
        write_plugin(tmp_path / file, file, "return {'exportPcap': lambda: 'mine'}")
        with bundled_server(tmp_path / file) as server:
            assert server.lua("return {exportPcap(), #getLoadedExtensions()}") == ["mine", 11]
