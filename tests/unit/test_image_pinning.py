"""How `--image` is read and pinned at the submitter."""

import gzip
import io
import json
import lzma
import os
import tarfile
import time

import pytest
import zstandard

from harness.images import Image, as_json, digest_of, file, index_of, oci_archive, tar
from harness.private_registry import IDENTITY_TOKEN, LOGIN, PrivateRegistry
from harvester.client import input_files
from harvester.client.dependencies.images import archives, logins, names, pinning, registry
from harvester.client.dependencies.images.blob_cache import BlobCache
from harvester.client.input_files import InputSelection
from harvester.errors import HarvesterError
from harvester.membership.member import MemberFolder

LOWER = tar(file("lower"))
IMAGE = Image(LOWER, tar(file("upper")), LOWER, Env=["PATH=/opt/bin", "A=b=c"])
OTHER = Image(tar(file("other")), architecture="s390x")
DIGEST = f"sha256:{64 * 'a'}"


@pytest.fixture(autouse=True)
def project(tmp_path, monkeypatch):
    (folder := tmp_path / "project").mkdir()
    (tmp_path / "home/.docker").mkdir(parents=True)
    monkeypatch.chdir(folder)
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    for name in ("REGISTRY_AUTH_FILE", "DOCKER_CONFIG", "XDG_RUNTIME_DIR", "XDG_CONFIG_HOME"):
        monkeypatch.delenv(name, raising=False)
    return folder


@pytest.fixture
def select(tmp_path, project):
    return lambda name, *command: InputSelection(
        project, MemberFolder(tmp_path / "member"), command, [], name
    )


@pytest.fixture
def pin(tmp_path, select):
    def pin(name):
        selection = select(name, "true")
        image = pinning.pin(name, selection, tmp_path / "cache").image
        for layer in image.layers:
            with open(selection.attached_files[f"layer-{layer}"].source, "rb") as attached:
                assert digest_of(attached.read()) == f"sha256:{layer}"
        return image

    return pin


@pytest.fixture
def log_in(tmp_path):
    def log_in(settings, encoding="utf-8"):
        (tmp_path / "home/.docker/config.json").write_text(json.dumps(settings), encoding=encoding)

    return log_in


@pytest.fixture
def private(log_in):
    with PrivateRegistry(*index_of(OTHER, IMAGE)) as served:
        log_in({"auths": {served.host: {"auth": LOGIN}}})
        yield served


@pytest.mark.parametrize(
    ("name", "expected"),
    [
        ("python", (names.DEFAULT_REGISTRY, "library/python", "latest")),
        ("python:3.12", (names.DEFAULT_REGISTRY, "library/python", "3.12")),
        ("rocker/r-ver:4.4", (names.DEFAULT_REGISTRY, "rocker/r-ver", "4.4")),
        ("docker://localhost/a", ("localhost", "a", "latest")),
        (f"lab.example:5000/a/b__c:v1@{DIGEST}", ("lab.example:5000", "a/b__c", DIGEST)),
        ("[::1]:5000/a:1.tar", ("[::1]:5000", "a", "1.tar")),
    ],
)
def test_a_reference_is_read_as_docker_reads_it(name, expected):
    assert names.archive_named_by(name) is None
    assert names.parse_reference(name) == expected


@pytest.mark.parametrize("name", ["Python", "a:", "a@sha256:12", "a//b", "a b", "https://lab.example/a"])
def test_a_malformed_reference_is_refused(name):
    with pytest.raises(HarvesterError, match="neither a file nor a reference"):
        names.parse_reference(name)


@pytest.mark.parametrize(
    "name", ["tool.tar", "out/tool.tar.gz", "./tool", "/tool", r"C:\tool", "oci-archive:a"]
)
def test_a_missing_archive_is_not_taken_for_a_reference(name):
    assert names.archive_named_by(name) is not None


@pytest.mark.parametrize("compress", [bytes, gzip.compress, lzma.compress, zstandard.compress])
@pytest.mark.parametrize("form", [Image.oci_archive, Image.docker_archive])
def test_each_form_of_archive_gives_the_layers_and_the_variables(pin, project, form, compress):
    (project / "image").write_bytes(compress(form(IMAGE)))
    image = pin("./image")
    plain = [digest_of(layer).removeprefix("sha256:") for layer in IMAGE.layers]
    assert list(image.layers) == (IMAGE.layer_digests if form is Image.oci_archive else plain)
    assert (image.platform, image.variables) == ("linux-x86_64", {"PATH": "/opt/bin", "A": "b=c"})


def test_an_oci_layout_may_be_a_folder_and_may_lack_platforms_that_its_index_lists(pin, project):
    descriptor, blobs = index_of(IMAGE, OTHER)
    pulled = {digest: data for digest, data in blobs.items() if digest not in IMAGE.blobs}
    with tarfile.open(fileobj=io.BytesIO(oci_archive([descriptor], pulled))) as archive:
        archive.extractall(project / "layout", filter="data")
    assert pin("./layout").platform == "linux-s390x"


def test_an_archive_is_read_again_only_once_it_has_changed(pin, project, monkeypatch):
    monkeypatch.setattr(archives, "_SETTLED_S", -1)
    (project / "image.tar").write_bytes(IMAGE.oci_archive())
    first = pin("image.tar")
    with monkeypatch.context() as patched:
        patched.delattr(archives, "_store_files")
        assert pin("image.tar") == first
    (project / "new.tar").write_bytes(OTHER.oci_archive())
    (project / "new.tar").replace(project / "image.tar")
    assert pin("image.tar").platform == "linux-s390x"


BAD_ARCHIVES = {
    "no tar archive": b"FROM debian\n",
    "it is damaged, or": IMAGE.docker_archive()[:5000],
    "PowerShell": "text".encode("utf-16"),
    "holds no manifest": tar(file("bin/sh")),
    "does not match its digest": IMAGE.docker_archive().replace(b"upper", b"UPPER"),
    "it is damaged: blobs": oci_archive(
        [IMAGE.descriptor], IMAGE.blobs | {digest_of(IMAGE.configuration): b""}
    ),
    "it lacks blobs": oci_archive([IMAGE.descriptor], dict([IMAGE.blobs.copy().popitem()])),
    "several images": oci_archive([IMAGE.descriptor, OTHER.descriptor], IMAGE.blobs | OTHER.blobs),
    "only images for Linux": Image(LOWER, os="windows").oci_archive(),
    "malformed": tar(file("manifest.json", as_json([{"Config": 1}]))),
    r"\$.variables": Image(LOWER, Env=["A=\0"]).oci_archive(),
}


@pytest.mark.parametrize("reason", BAD_ARCHIVES)
def test_an_archive_that_cannot_be_used_is_refused_with_the_reason(pin, project, reason):
    (project / "image.tar").write_bytes(BAD_ARCHIVES[reason])
    with pytest.raises(HarvesterError, match=f"the image image.tar cannot be used: .*{reason}"):
        pin("image.tar")


def test_an_archive_in_the_folder_is_not_an_input_and_does_not_count(select, project, monkeypatch):
    monkeypatch.setattr(input_files, "FOLDER_BYTES_MAX", 100)
    (project / "image.tar").write_bytes(IMAGE.oci_archive())
    (project / "job.py").touch()
    assert list(select("image.tar", "job.py").found) == ["job.py"]


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_registrys_login_in_the_folder_stays_behind(select, project, capfd, encoding):
    (project / "logins").write_text(json.dumps({"auths": {"host": {"auth": LOGIN}}}, indent=2), encoding)
    (project / "config.json").write_text(json.dumps({"auths": {"host": {}}, "auth": ""}), encoding)
    assert list(select("host/tool", "true").found) == ["config.json"]
    assert "left behind as secret: logins" in capfd.readouterr().err


@pytest.mark.parametrize("command", [("python", "job.py"), ("/usr/bin/python3", "-V"), ("solver",)])
def test_a_command_names_the_images_programs_and_not_the_submitters(select, project, command):
    (project / "job.py").touch()
    (project / "solver").touch()
    assert select("./image", *command).command == command


def test_the_user_is_told_of_an_entrypoint(pin, project, capfd):
    (project / "image.tar").write_bytes(Image(LOWER, Entrypoint=["/activate", "a b"]).oci_archive())
    pin("image.tar")
    assert "start the command with /activate 'a b'" in capfd.readouterr().err


@pytest.mark.parametrize("scheme", ["Bearer", "Basic"])
def test_a_private_image_is_pulled_once_and_the_login_does_not_follow_a_redirect(pin, private, scheme):
    private.scheme = scheme
    image = pin(f"{private.host}/lab/tool:1")
    assert (
        list(image.layers) == IMAGE.layer_digests and f"sha256:{image.digest}" == IMAGE.descriptor["digest"]
    )
    assert pin(f"{private.host}/lab/tool:1") == image
    assert [authorization for _, authorization in private.downloads] == [None, None, None]


def test_a_digest_that_was_pulled_before_needs_no_registry_but_a_tag_does(pin, private):
    image = pin(f"{private.host}/lab/tool:1")
    private.blobs.clear()
    assert pin(f"{private.host}/lab/tool@sha256:{image.digest}") == image
    with pytest.raises(HarvesterError, match=r"answers 404 Not Found \(manifest unknown\)"):
        pin(f"{private.host}/lab/tool:1")
    private.close()
    with pytest.raises(HarvesterError, match=r"cannot be reached: .*Connection refused"):
        pin(f"{private.host}/lab/tool:1")


def test_a_download_that_breaks_is_repeated_and_one_that_stays_wrong_is_refused(pin, private):
    private.breaks_left = 2
    upper = f"sha256:{IMAGE.layer_digests[1]}"
    private.blobs[upper] = private.blobs[upper][::-1]
    with pytest.raises(HarvesterError, match=f"{upper} is cut short or damaged"):
        pin(f"{private.host}/lab/tool:1")
    private.blobs[DIGEST] = private.blobs["1"]
    with pytest.raises(HarvesterError, match=f"does not match {DIGEST}"):
        pin(f"{private.host}/lab/tool@{DIGEST}")


def test_without_a_login_the_error_says_how_to_get_one(pin, private, log_in):
    log_in({})
    with pytest.raises(HarvesterError, match=f"access denied.*private: try `docker login {private.host}`"):
        pin(f"{private.host}/lab/tool:1")


def test_a_credential_helper_may_give_an_identity_token(pin, private, log_in, tmp_path, monkeypatch):
    answer = json.dumps({"Username": "<token>", "Secret": IDENTITY_TOKEN})
    helper = tmp_path / "docker-credential-lab"
    helper.write_text(f"#!/bin/sh\n[ \"$1 $(cat)\" = 'get {private.host}' ] && echo '{answer}'\n")
    helper.chmod(0o755)
    monkeypatch.setenv("PATH", f"{tmp_path}:{os.environ['PATH']}")
    log_in({"credsStore": "lab", "auths": {private.host: {}}})
    assert list(pin(f"{private.host}/lab/tool:1").layers) == IMAGE.layer_digests


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize("key", ["lab.example", "https://lab.example/v1/", "lab.example/group"])
def test_a_login_is_found_for_its_own_registry_only(log_in, key, encoding):
    log_in({"auths": {key: {"auth": LOGIN}}}, encoding)
    assert logins.find(names.parse_reference("lab.example/group/tool")) == ("ada", "pass:word")
    assert logins.find(names.parse_reference("lab.example:5000/group/tool")) is None


@pytest.mark.parametrize(
    ("address", "is_local"), [("http://lab.example", True), ("http://127.0.0.1", False), ("file:///a", True)]
)
def test_only_a_registry_on_this_machine_may_use_plain_http(address, is_local):
    with pytest.raises(HarvesterError, match="not encrypted"):
        registry.check_address(address, registry_is_local=is_local)


def test_the_cache_drops_what_has_long_been_unused(tmp_path):
    cache = BlobCache(tmp_path / "cache")
    old, used = cache.add([b"old"]), cache.add([b"used"])
    long_ago = time.time() - 40 * 24 * 3600
    for each in (tmp_path / "cache").glob("*/*"):
        os.utime(each, (long_ago, long_ago))
    assert cache.has(used)
    cache.trim()
    assert cache.has(used) and not cache.has(old)
