"""Reads manifests, indexes and configs, of OCI and of Docker's schema 2. It does no I/O."""

import hashlib
from typing import Annotated, TypeVar

import msgspec

from agentguard.errors import AgentGuardError
from agentguard.policy.image_reference import DIGEST
from agentguard.sandbox.images.unpack_messages import BAD_IMAGE_FIX

ACCEPT = ", ".join(
    (
        "application/vnd.oci.image.index.v1+json",
        "application/vnd.oci.image.manifest.v1+json",
        "application/vnd.docker.distribution.manifest.list.v2+json",
        "application/vnd.docker.distribution.manifest.v2+json",
    )
)
MAX_MANIFEST_BYTES = 4 << 20  # what the distribution specification asks a client to take
MAX_CONFIG_BYTES = 8 << 20
MAX_LAYERS = 256  # Docker stops at 125

_MAX_SETTINGS_CHARACTERS = 256 * 1024
_CONFIGS = ("application/vnd.oci.image.config.v1+json", "application/vnd.docker.container.image.v1+json")
_LAYERS = ("application/vnd.oci.image.layer.", "application/vnd.docker.image.rootfs.")
_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_BASE_VARIANTS = (None, "", "v1", "v8")

_T = TypeVar("_T")
_Digest = Annotated[str, msgspec.Meta(pattern=rf"\A(?:{DIGEST.pattern})\Z")]


class Platform(msgspec.Struct):
    os: str = ""
    architecture: str = ""
    variant: str | None = None

    def __str__(self) -> str:
        return f"{self.os}/{self.architecture}"[:40]


class Descriptor(msgspec.Struct, rename="camel"):
    digest: _Digest
    size: Annotated[int, msgspec.Meta(ge=0)]
    media_type: str = ""
    platform: Platform | None = None


class Manifest(msgspec.Struct, rename="camel"):
    """A manifest, or an index, which has `manifests`."""

    schema_version: int
    manifests: list[Descriptor] | None = None
    config: Descriptor | None = None
    layers: Annotated[list[Descriptor], msgspec.Meta(max_length=MAX_LAYERS)] | None = None


class _Settings(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    labels: dict[str, str] | None = None


class _Rootfs(msgspec.Struct):
    diff_ids: list[_Digest] | None = None


class ImageConfig(Platform, kw_only=True):
    rootfs: _Rootfs
    config: _Settings | None = None

    @property
    def env(self) -> dict[str, str]:
        pairs = (entry.partition("=") for entry in (self.config and self.config.env) or () if "\0" not in entry)
        return {name: value for name, equals, value in pairs if name and equals}

    @property
    def labels(self) -> dict[str, str]:
        return (self.config and self.config.labels) or {}


def digest_of(content: bytes, algorithm: str = "sha256") -> str:
    return f"{algorithm}:{hashlib.new(algorithm, content).hexdigest()}"


def verify(content: bytes, digest: str, what: str) -> None:
    if (found := digest_of(content, digest.partition(":")[0])) != digest:
        raise wrong_digest(what, digest, found)


def wrong_digest(what: str, expected: str, found: str) -> AgentGuardError:
    return AgentGuardError(f"{what} has the wrong digest: {found}, and not {expected}.", BAD_IMAGE_FIX)


def _decode(content: bytes, kind: type[_T], what: str) -> _T:
    try:
        return msgspec.json.decode(content, type=kind)
    except (msgspec.DecodeError, UnicodeError, RecursionError) as error:
        raise AgentGuardError(f"the image's {what} is invalid: {str(error)[:300]}.", BAD_IMAGE_FIX) from None


def parse(content: bytes) -> Manifest:
    manifest = _decode(content, Manifest, "manifest")
    if manifest.schema_version != 2:
        raise AgentGuardError(
            f"the image's manifest has schema {manifest.schema_version}, and only 2 is supported.",
            "Push it again with a current tool.",
        )
    return manifest


def platform_of(machine: str) -> Platform:
    return Platform("linux", _ARCHITECTURES.get(machine, machine))


def choose(index: list[Descriptor], wanted: Platform) -> Descriptor:
    """Return the entry for a platform, in the variant that asks least of the processor."""
    fitting = [one for one in index if str(one.platform or wanted) == str(wanted)]
    if not fitting:
        others = sorted({str(one.platform) for one in index} - {"unknown/unknown"})[:12]
        raise _other_platform(", ".join(others) or "no platform", wanted)

    def rank(one: Descriptor) -> tuple[bool, str]:
        variant = one.platform and one.platform.variant
        return not one.platform, "" if variant in _BASE_VARIANTS else str(variant)

    return min(fitting, key=rank)


def _other_platform(has: str, wanted: Platform) -> AgentGuardError:
    return AgentGuardError(f"the image is for {has}, and this machine is {wanted}.", "Use one that is built for it.")


def blobs(manifest: Manifest) -> tuple[Descriptor, list[Descriptor]]:
    """Return an image's config and layers. Refuse another kind of artifact."""
    config, layers = manifest.config, manifest.layers or []
    others = [one for one in layers if not one.media_type.startswith(_LAYERS) or "encrypted" in one.media_type]
    others += [config] if config and config.media_type not in _CONFIGS else []
    if not config or others:
        has = others[-1].media_type[:100] if others else "no config"
        raise AgentGuardError(f"that is no image which can be unpacked: it has {has}.", "Name a container image.")
    if config.size > MAX_CONFIG_BYTES:
        raise AgentGuardError(f"the image's config is over the limit of {MAX_CONFIG_BYTES >> 20} MiB.", BAD_IMAGE_FIX)
    return config, layers


def parse_config(content: bytes, layers: int, wanted: Platform) -> ImageConfig:
    config = _decode(content, ImageConfig, "config")
    if config.os and config.architecture and str(config) != str(wanted):
        raise _other_platform(str(config), wanted)
    if len(diff_ids := config.rootfs.diff_ids or []) != layers:
        raise AgentGuardError(f"the image has {layers} layers, and its config lists {len(diff_ids)}.", BAD_IMAGE_FIX)
    if len(ascii((config.env, config.labels))) > _MAX_SETTINGS_CHARACTERS:
        limit = _MAX_SETTINGS_CHARACTERS >> 10
        raise AgentGuardError(f"the image's variables and labels are over the limit of {limit} KiB.", BAD_IMAGE_FIX)
    return config
