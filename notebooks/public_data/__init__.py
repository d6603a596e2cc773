"""Other people's datasets, which are fetched at run time and never kept in this project."""

import os
from pathlib import Path
from unittest import SkipTest

import pooch

_GITHUB = "https://raw.githubusercontent.com"
_BFCL = (
    f"{_GITHUB}/ShishirPatil/gorilla/6ea57973c7a6097fd7c5915698c54c17c5b1b6c8"
    "/berkeley-function-call-leaderboard/bfcl_eval/data"
)
_CLINC = f"{_GITHUB}/clinc/oos-eval/828f8093932c8fe6ca7936c3d2e52903b1c523de/data"
_NLUPP = (
    f"{_GITHUB}/PolyAI-LDN/task-specific-datasets/57ec275d8078af65b7731c2a98be812d844a6d6b"
    "/nlupp/data"
)
_NLUPP_FOLDS = {
    "banking/fold0": "bc9544ba197f5f073d07beab056466997ad986077d1ee46b434a251568034d0c",
    "banking/fold1": "ebe7cb30185e0884c9f6a20c8650636bb7ed0419d1a1a5608d63eb323f5df2ec",
    "banking/fold2": "9ce7cc6605cfa7dcb07be2b5f6ecb6cc075db5f344c998963a7a0be34727db99",
    "banking/fold3": "caff1b2b46503f85ae0ea2add66498857b341c87e87fa3dfbd3e8f12ee092fcd",
    "banking/fold4": "2c5121f7bcdca72c5a790b6a5ab1de6e0d89f5e9c6038bfa36507942f91aae5e",
    "banking/fold5": "fbc4252be25dfe5fd81b246eb51bcd9fccf509e43d29968832b99dcd0595449e",
    "banking/fold6": "fc2cbe872188462202f0fa4abdc4ee3bb38df130530500cb29f0c58c7f130cf1",
    "banking/fold7": "3029b8f9364ce6fc5ea202dc3b5d00b89a678cc90e49be0b865ace4cd944cea9",
    "banking/fold8": "7c76964657343991ed2d2c874db11b679b35cbe9fbf1ab05259667c02fd87335",
    "banking/fold9": "2d26f835b622d2c8bf83f4f29ebfc2cf5b1615f9cf7082e341f2cd77fd5d6a89",
    "banking/fold10": "a61de5477bd09ac0baa4152705be278f819de5ae60226c65c19d341b01330f6f",
    "hotels/fold0": "16724351a44b5c8b32c84a827dcd8530f4d248c6fac4d309d88fd21245fca448",
    "hotels/fold1": "123aeb21f3c73a47ce7df75ff28ba2cd318c9782f1c779e75e8e9322a36e68e7",
    "hotels/fold2": "517732b73e40ac30993ec9ca7e7531ca2e7abac829258391961836dd7ebdc2d6",
    "hotels/fold3": "555561c4484df605b2d180f762559d013bc864b304a6619a172d582eff15f859",
    "hotels/fold4": "a6c7459c085a09646a1c77de4c70a288076d2426a7f2f15c8838dc4e3d4ee9a6",
    "hotels/fold5": "489b91cb4132083fc975b85cce9774602e9aa7af46db2b7561884af17e281453",
    "hotels/fold6": "052e52bf41f87b24c5bbf246e871f6456b105230bd84a8f7f13ff65bedcc2cad",
    "hotels/fold7": "aa7869f8031cd3caa94675cc92052afd8526cbaa81b400de665fb95ba4b62c6c",
    "hotels/fold8": "1d20d1b1b0ff349f33649d219b2359828977fd9663ba758e4e9e67672a0954a2",
    "hotels/fold9": "0346a8658c7e47750d7a8589cd8b3b3e22f8beed3074b6488daa4213f47b5966",
    "hotels/fold10": "b5ed876c74026c5be1aa6ae3956134a89894e01baa410c1ded1e52e72750839e",
}
_BFCL_MEMORY = {
    "BFCL_v4_memory": "40fc21d4528af53c6b44204def89e81515d0101654229e2c2e82bbf5f047b14f",
    "possible_answer/BFCL_v4_memory": (
        "2355cf8d842f94af6bcb7bfa6ad2f9e472bc6d825d6ecd45702cfc41e27d7e5d"
    ),
    **{
        f"memory_prereq_conversation/memory_{scenario}": checksum
        for scenario, checksum in {
            "customer": "806ac91e558e3d933e526ecc0c286e417657f76a3c9b9073eef830a532eb4eb2",
            "finance": "3cef1f235667f479b8f45c7082247454b2129ee88fe4fbcdbc53fd2cdf495b75",
            "healthcare": "56e7bd7b2e7c01efe81f1e0be85149ea3886bb2d9cb59f90e9d9e27b91f4604d",
            "notetaker": "07f3239ef2e9e1421901f05d3c8192469fa129324e124a47bcb35ff9c7785c91",
            "student": "e2d6c32e9e2671c61f682e845dcdafd9eee7c9f3e2d5da1615d3afd2aeecf2f0",
        }.items()
    },
}
FILES = {
    **{f"bfcl/{name}.json": (f"{_BFCL}/{name}.json", sha) for name, sha in _BFCL_MEMORY.items()},
    "bfcl/BFCL_v4_simple_python.json": (
        f"{_BFCL}/BFCL_v4_simple_python.json",
        "82dd63ba502eb2520c6b5d1d9a5c4b590e03ff261565175561f6228a367d1991",
    ),
    "bfcl/possible_answer/BFCL_v4_simple_python.json": (
        f"{_BFCL}/possible_answer/BFCL_v4_simple_python.json",
        "90cd5bc653690ee8e459b5b3f3fc9458606f7f3fcbf795bb51b7dc581f8c86dc",
    ),
    "clinc150/data_full.json": (
        f"{_CLINC}/data_full.json",
        "36923c3705a59e08fe9c3883d8bc2dd966ef93e22cb78ac41171782a698d56e0",
    ),
    "clinc150/domains.json": (
        f"{_CLINC}/domains.json",
        "b947b579d3b8e74b06f93b01083d8efaff2888b43a3e362533bd88a6e1211b3a",
    ),
    "tau_bench/gpt-4o-airline.json": (
        f"{_GITHUB}/sierra-research/tau-bench/59a200c6d575d595120f1cb70fea53cef0632f6b"
        "/historical_trajectories/gpt-4o-airline.json",
        "e9e6c0297660c537f83d4fd9c476ce7a9a86ecd2784874b7bfc13be598e37bfa",
    ),
    "svamp/SVAMP.json": (
        f"{_GITHUB}/arkilpatel/SVAMP/689d7ccac74b9983a2ac7cc3b264f441b99e7c53/SVAMP.json",
        "5be77703a6d891ae476d7c082787ad361392aa02453b132516cdd5f4e7934e3e",
    ),
    **{
        f"nlupp/{fold}.json": (f"{_NLUPP}/{fold}.json", checksum)
        for fold, checksum in _NLUPP_FOLDS.items()
    },
}


def fetch(name: str) -> str:
    """Return the text of the file `name`."""
    return fetch_path(name).read_text("utf-8")


def fetch_path(name: str) -> Path:
    """Return the path of the file `name` in AGENTLAB_DATASETS, or else of its download."""
    url, checksum = FILES[name]
    if directory := os.environ.get("AGENTLAB_DATASETS"):
        path = Path(directory) / name
        if not path.is_file():
            raise SkipTest(f"The folder in AGENTLAB_DATASETS has no {name}.")
        if pooch.file_hash(str(path)) != checksum:
            raise ValueError(f"{path} differs from the pinned file at {url}.")
        return path
    pooch.get_logger().setLevel("WARNING")  # a first download must not change a cell's output
    try:
        saved = pooch.retrieve(url, checksum, path=pooch.os_cache("agentlab") / "datasets")
    except OSError as error:
        raise SkipTest(
            f"{name} did not download ({type(error).__name__}), and AGENTLAB_DATASETS is not set."
        ) from None
    return Path(saved)
