"""Resolution of a model name to its weights.

The reprs of `Published` and `File` are `Model.origin`, from which recording paths are derived.
"""

from dataclasses import dataclass, field
from pathlib import Path


@dataclass(frozen=True)
class Family:
    """The properties that all checkpoints of one model series share."""

    name_pattern: str
    architecture: str
    pre_tokenizer: str
    tokenizer_sha256: str
    tokenizer_config_sha256: str
    assistant_prefix: str = ""
    """The text that the chat template inserts at the start of every assistant turn."""


SMOLLM2 = Family(
    name_pattern="SmolLM2-{size}-Instruct",
    architecture="llama",
    pre_tokenizer="smollm",
    tokenizer_sha256="9ca9acddb6525a194ec8ac7a87f24fbba7232a9a15ffa1af0c1224fcd888e47c",
    tokenizer_config_sha256="4ec77d44f62efeb38d7e044a1db318f6a939438425312dfa333b8382dbad98df",
)
SMOLLM3 = Family(
    name_pattern="SmolLM3-{size}",
    architecture="smollm3",
    pre_tokenizer="smaug-bpe",
    tokenizer_sha256="7b6a500b662a34eb3f0374db856ba4ad7de4c81040571d78dc0d357238930005",
    tokenizer_config_sha256="59a64b39f05ee0acf7479bbccf99a44d9e481c1a4a494eb03838ae3c35eb29be",
    assistant_prefix="<think>\n\n</think>\n",  # An empty block turns thinking off.
)


@dataclass(frozen=True)
class Published:
    """A checkpoint on Hugging Face, pinned by commit and checksum."""

    size: str
    quantisation: str
    download_gb: float
    kept_gb: float
    revision: str
    config_sha256: str
    weights_sha256: str | tuple[str, ...]
    """The digest of the weights file, or of each shard in order."""
    family: Family = field(default=SMOLLM2, repr=False)

    @property
    def name(self) -> str:
        """The model name in results and recordings."""
        return f"{self.family.name_pattern.format(size=self.size)}-{self.quantisation}"

    @property
    def repository(self) -> str:
        """The Hugging Face repository id."""
        return f"HuggingFaceTB/{self.family.name_pattern.format(size=self.size)}"

    @property
    def checksums(self) -> dict[str, str]:
        """The SHA-256 digest of each file to download, by file name."""
        checksums = {
            "tokenizer.json": self.family.tokenizer_sha256,
            "tokenizer_config.json": self.family.tokenizer_config_sha256,
            "config.json": self.config_sha256,
        }
        if isinstance(self.weights_sha256, str):
            return checksums | {"model.safetensors": self.weights_sha256}
        shard_count = len(self.weights_sha256)
        for number, checksum in enumerate(self.weights_sha256, start=1):
            checksums[f"model-{number:05}-of-{shard_count:05}.safetensors"] = checksum
        return checksums


@dataclass(frozen=True)
class File:
    """A user's GGUF file at `path`."""

    path: Path

    @property
    def name(self) -> str:
        """The model name in results and recordings."""
        return self.path.stem


Weights = Published | File

PUBLISHED_CHECKPOINTS = [
    Published(
        "1.7B",
        "Q4_0",
        3.4,
        1.0,
        "31b70e2e869a7173562077fd711b654946d38674",
        "994f50b16abb4ae00880baefe03c10260b5bd608d2bf586f7056ca05a534feea",
        "f55217be716b6a997b97b9d8d7eb6fad02e00858f5010ec24f64603c3a98a0e8",
    ),
    Published(
        "3B",
        "Q4_0",
        6.2,
        1.9,
        "fcdab600285a1a9288ed2b08a38e2499bb9cca79",
        "c72b1031274ff4626e434d0019e88e95a767460135db9ee492eb80652b786af1",
        (
            "e5eed4113a925264c33e3cdf76cd9f547c06a207ef2270914a7274a2bf685ffd",
            "6c3ad90646457295723e4da5ee8afac47006e20407b122df5174693dd8d68a43",
        ),
        SMOLLM3,
    ),
    Published(
        "360M",
        "Q8_0",
        0.7,
        0.4,
        "a10cc1512eabd3dde888204e902eca88bddb4951",
        "224f72354f10d617a359cc82ad15a3c96e866b9b2ffadb81997eeea9e88e22ee",
        "e6bffe7435d7ddc10fd3b9a9efd429dafbacb1cb17015fb5562664e7532bf86e",
    ),
    Published(
        "135M",
        "Q8_0",
        0.3,
        0.15,
        "12fd25f77366fa6b3b4b768ec3050bf629380bac",
        "8eb740e8bbe4cff95ea7b4588d17a2432deb16e8075bc5828ff7ba9be94d982a",
        "5af571cbf074e6d21a03528d2330792e532ca608f24ac70a143f6b369968ab8c",
    ),
]


def find_weights(name: str) -> Weights | None:
    """Return the weights for the model `name`, or None if it is not an embedded model."""
    if name.lower().endswith(".gguf"):
        return File(Path(name.removeprefix("local:")).expanduser().absolute())
    family, _, size = name.partition(":")
    if family != "local":
        return None
    for published in PUBLISHED_CHECKPOINTS:
        if size.upper() in ("", published.size):
            return published
    sizes = ", ".join(f'"local:{published.size}"' for published in PUBLISHED_CHECKPOINTS)
    raise ValueError(f"There is no embedded model {name!r}. Use {sizes} or a .gguf file's path.")
