"""The rules of docs/architecture.md, checked on the source without running it."""

import ast
import re
import subprocess
import sys
from importlib.util import resolve_name

import pytest
from support import PACKAGE, ROOT
from transformers.dynamic_module_utils import get_imports

from nemotron_h_vl.hf.flat_modules import flat_name, flatten
from nemotron_h_vl.hf.user_modules import STAY_BEHIND

NAME = "nemotron_h_vl"
# A package imports only from the rows below its own.
ROWS = [
    {"cli"},
    {"server"},
    {"chat", "documents", "training", "checkpoints"},
    {"demo", "client"},
    {"nano", "omni", "parse"},
    {"multimodal"},
    {"hybrid", "radio", "sound", "prompts"},
    {"decoding"},
    {"layers", "quantization", "media"},
    {"ops", "hf"},
    {"vllm_plugin"},
]
ROW_OF = {package: number for number, row in enumerate(ROWS) for package in row}
TRAVELLING = {package for package in ROW_OF if ROW_OF["nano"] <= ROW_OF[package] <= ROW_OF["hf"]}
# What a saved checkpoint may ask its user to install, with what those bring. The rest is imported on use.
REQUIRED = {"torch", "transformers", "timm", "einops", "PIL"}
BROUGHT = {"numpy", "safetensors", "tokenizers", "huggingface_hub", "packaging", "jinja2", "torchvision"}
ROOT_FILES = """
    configuration_nemotron_h_vl.py modeling_nemotron_h_vl.py processing_nemotron_h_vl.py image_processing.py
    configuration_nemotron_omni.py modeling_nemotron_omni.py processing_nemotron_omni.py
    image_processing_nemotron_omni.py
    configuration_nemotron_parse.py modeling_nemotron_parse.py processing_nemotron_parse.py
    image_processing_nemotron_parse.py checkout.py video_io.py
    config.json generation_config.json preprocessor_config.json chat_template.jinja
    README.md LICENSE Makefile MANIFEST.in pyproject.toml setup.py .gitignore .ci
    src tests docs examples benchmarks scripts
"""

# Each module of a sub-package, such as "layers.attention" or "layers.__init__".
PATHS = {".".join(path.relative_to(PACKAGE).with_suffix("").parts): path for path in PACKAGE.glob("*/**/*.py")}
TEXTS = {module: path.read_text(encoding="utf-8") for module, path in PATHS.items()}
TREES = {module: ast.parse(text) for module, text in TEXTS.items()}


def package_of(module):
    return module.partition(".")[0]


TRAVELLERS = [module for module in TREES if package_of(module) in TRAVELLING and not module.endswith("__init__")]


def import_statements(module):
    return [node for node in ast.walk(TREES[module]) if isinstance(node, ast.Import | ast.ImportFrom)]


def imported_by(module):
    """The full name of everything that it imports, at any depth, by a statement or by a string."""
    anchor = f"{NAME}.{module}".rpartition(".")[0]
    names = []
    for node in ast.walk(TREES[module]):
        if isinstance(node, ast.Import):
            names += [alias.name for alias in node.names]
        elif isinstance(node, ast.ImportFrom):
            source = resolve_name("." * node.level + (node.module or ""), anchor)
            names += [f"{source}.{alias.name}" for alias in node.names]
        elif isinstance(node, ast.Call) and ast.unparse(node.func).endswith("import_module"):
            names += [argument.value for argument in node.args[:1] if isinstance(argument, ast.Constant)]
    return names


def test_every_package_has_a_row():
    assert {package_of(module) for module in TREES} == set(ROW_OF)
    assert set(STAY_BEHIND) == set(ROW_OF) - TRAVELLING
    assert {path.name for path in PACKAGE.glob("*.py")} == {"__init__.py", "video_io.py"}


def test_a_package_imports_only_from_the_rows_below_it():
    """A name of the top-level package counts as an import from no row: it could be from any."""
    faults = []
    for module in TREES:
        own = package_of(module)
        for name in imported_by(module):
            top, _, inside = name.partition(".")
            other = package_of(inside)
            if top != NAME or other == own:
                continue
            if other == "vllm_plugin" or ROW_OF.get(other, -1) <= ROW_OF[own]:
                faults.append(f"{module} imports {name}")
    assert faults == []


def test_a_module_that_travels_imports_ours_in_the_one_form_that_is_rewritten():
    faults = []
    for module in TRAVELLERS:
        ours = [node for node in import_statements(module) if re.match(rf"\w+ (\.|{NAME}\b)", ast.unparse(node))]
        for node in ours:
            source = getattr(node, "module", None) or ""
            if getattr(node, "level", 0) or source.removeprefix(f"{NAME}.") not in TRAVELLERS:
                faults.append(f"{module}: {ast.unparse(node)}")
        # Both transformers and we find imports as text, so a line of a docstring would be taken for one.
        as_text = re.findall(rf"^\s*(?:from|import)\s+(?:\.|{NAME}\b)", TEXTS[module], re.MULTILINE)
        if len(as_text) != len(ours):
            faults.append(f"{module} has {len(ours)} such imports, and {len(as_text)} lines that look like one")
        if re.search(rf"import_module\(\s*f?\"(\.|{NAME})", TEXTS[module]):
            faults.append(f"{module} imports one of ours by a string")
    assert faults == []


def test_a_module_that_travels_imports_optional_packages_only_on_use():
    """Loading by repo id checks every import statement, even inside a function, but for those inside `try`."""
    allowed = {NAME, *REQUIRED, *BROUGHT, *sys.stdlib_module_names}
    faults = []
    for module in TRAVELLERS:
        faults += [f"{module} imports {package}" for package in get_imports(PATHS[module]) if package not in allowed]
    assert faults == []


@pytest.mark.parametrize("package", sorted(TRAVELLING))
def test_a_package_that_travels_has_only_a_docstring_in_its_init(package):
    tree = TREES[f"{package}.__init__"]
    assert ast.get_docstring(tree)
    assert len(tree.body) == 1


def test_no_two_modules_share_a_flat_name_and_none_hides_a_library():
    """NVIDIA's video example puts the checkpoint's folder on `sys.path`."""
    assert len(flatten(PACKAGE, TRAVELLERS)) == len(TRAVELLERS)
    assert not {flat_name(module) for module in TRAVELLERS} & {*REQUIRED, *BROUGHT, *sys.stdlib_module_names}


def test_processing_never_imports_modeling():
    processing = [
        module for module in TRAVELLERS if "processing" in module or package_of(module) in ("media", "prompts")
    ]
    assert "nano.processing_nemotron_h_vl" in processing
    for module in processing:
        assert [name for name in flatten(PACKAGE, [module]) if name.startswith("modeling_")] == [], module


def test_the_root_holds_only_what_a_model_repo_and_a_project_need():
    if not (ROOT / ".git").exists():
        pytest.skip("needs a git checkout")
    tracked = subprocess.check_output(["git", "ls-files"], cwd=ROOT, text=True).splitlines()
    assert {name.partition("/")[0] for name in tracked} == set(ROOT_FILES.split())
