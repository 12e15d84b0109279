"""transformers may rename a private name in any release, and a hook that it no longer calls fails in silence."""

import ast
import functools
import importlib
import re
from pathlib import Path

import pytest
import torch
import transformers
from support import PACKAGE

# What transformers' guides and docstrings tell the author of a model to declare. These may stand outside hf/.
DECLARATIONS = {
    "_attn_implementation",
    "_can_compile_fullgraph",
    "_can_record_outputs",
    "_init_weights",
    "_keep_in_fp32_modules",
    "_keep_in_fp32_modules_strict",
    "_keys_to_ignore_on_load_missing",
    "_keys_to_ignore_on_load_unexpected",
    "_no_split_modules",
    "_skip_keys_device_placement",
    "_supports_attention_backend",
    "_supports_flash_attn",
    "_supports_sdpa",
    "_tied_weights_keys",
}
# Every private name that hf/ uses or overrides, under the class or module of transformers that has it.
MEMBERS = {
    "transformers:PreTrainedModel": "_auto_class _from_config _get_name _hf_peft_config_loaded _load_pretrained_model "
    "_upload_modified_files",
    "transformers:PreTrainedConfig": "_auto_class _upload_modified_files",
    "transformers:GenerationMixin": "_assisted_decoding _beam_search _get_candidate_generator "
    "_prepare_cache_for_generation _sample _valid_auto_compile_criteria",
    "transformers:ProcessorMixin": "_auto_class _upload_modified_files",
    "transformers:BaseImageProcessor": "_auto_class _upload_modified_files",
    "transformers:AutoModel": "_model_mapping",
    "transformers:CONFIG_MAPPING": "_extra_content",
    "transformers:MODEL_MAPPING": "_extra_content",
    "transformers.utils.chat_template_utils": "_get_template_variables",
}
# Options and marks, which no class has, under a file of transformers that reads them.
MENTIONS = {
    "utils/hub.py": "_raise_exceptions_for_connection_errors _raise_exceptions_for_missing_entries",
    "pipelines/__init__.py": "_from_pipeline",
    "modeling_utils.py": "_is_hf_initialized",
    "distributed/fsdp.py": "_is_fsdp_managed_module",
    "generation/utils.py": "_from_model_config _is_user_defined",
    "trainer.py": "_get_name",
}
# transformers mentions these too: torch's, accelerate's, a named tuple's, and the end of a layer's name.
OF_OTHER_LIBRARIES = {
    "_C",
    "_flash_attention_forward",
    "_hf_hook",
    "_asdict",
    "_fields",
    "_is_tracing",
    "_replace",
    "_proj",
}
PRIVATE = re.compile(r"\b_[a-zA-Z]\w*")
LIBRARY = Path(transformers.__file__).parent
# The plugin leans on vLLM, whose private names are not these.
SOURCES = [path for path in sorted(PACKAGE.rglob("*.py")) if "vllm_plugin" not in path.parts]


def pairs(table):
    return [(place, name) for place, names in table.items() for name in names.split()]


@functools.cache
def names_in_transformers():
    """Of all but its models."""
    paths = [path for path in LIBRARY.rglob("*.py") if path.relative_to(LIBRARY).parts[0] != "models"]
    paths += (LIBRARY / "models" / "auto").glob("*.py")
    return {name for path in paths for name in PRIVATE.findall(path.read_text(encoding="utf-8"))}


def uses_and_definitions(tree):
    """The private names that a module takes from some object or passes to one, and those that it defines."""
    used = set()
    defined = set()
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            used.add(node.attr)
            if isinstance(node.ctx, ast.Store) and ast.unparse(node.value) == "self":
                defined.add(node.attr)
        elif isinstance(node, ast.keyword | ast.arg):
            used.add(node.arg or "")
        elif isinstance(node, ast.Constant) and isinstance(node.value, str):
            used.add(node.value)
        elif isinstance(node, ast.ImportFrom) and (node.module or "").startswith("transformers"):
            used.update(alias.name for alias in node.names)
        elif isinstance(node, ast.FunctionDef):
            defined.add(node.name)
        elif isinstance(node, ast.Name) and isinstance(node.ctx, ast.Store):
            defined.add(node.id)
    return set(filter(PRIVATE.fullmatch, used)), defined


def bases_beside(cls):
    """Its own, and those of its subclasses, since a mixin overrides methods of classes that it does not derive from."""
    return set(cls.__mro__).union(*map(bases_beside, type.__subclasses__(cls)))


def inherited_names(module, tree):
    """The private names that the module's classes have from transformers, and those of them that they override."""
    inherited = set()
    overridden = set()
    for node in tree.body:
        if not isinstance(node, ast.ClassDef):
            continue
        bases = [
            base for base in bases_beside(getattr(module, node.name)) if base.__module__.startswith("transformers.")
        ]
        theirs = {name for base in bases for name in vars(base) if PRIVATE.fullmatch(name)}
        inherited |= theirs
        overridden |= theirs & uses_and_definitions(node)[1]
    return inherited, overridden


@functools.cache
def private_names_by_file():
    """A name is transformers' if one of its bases has it, or if it occurs there and no code of ours defines it."""
    trees = {path: ast.parse(path.read_text(encoding="utf-8")) for path in SOURCES}
    scans = {path: uses_and_definitions(tree) for path, tree in trees.items()}
    ours = set().union(*(defined for _, defined in scans.values()))
    listed = {name for _, name in pairs(MEMBERS) + pairs(MENTIONS)}
    of_others = {*dir(torch.nn.Module()), *OF_OTHER_LIBRARIES}
    foreign = (names_in_transformers() - ours - of_others) | listed

    modules = {}
    for path, tree in trees.items():
        if any(isinstance(node, ast.ClassDef) for node in tree.body):
            modules[path] = importlib.import_module(".".join(path.relative_to(PACKAGE.parent).with_suffix("").parts))

    found = {}
    for path, (used, defined) in scans.items():
        names = (used & foreign) | (defined & listed)
        if path in modules:
            inherited, overridden = inherited_names(modules[path], trees[path])
            names |= (used & inherited) | overridden
        found[path.relative_to(PACKAGE).as_posix()] = names - DECLARATIONS
    return found


@pytest.mark.parametrize(("owner", "name"), pairs(MEMBERS))
def test_a_private_member_still_exists(owner, name):
    module, _, attribute = owner.partition(":")
    holder = importlib.import_module(module)
    assert hasattr(getattr(holder, attribute) if attribute else holder, name)


@pytest.mark.parametrize(("file", "name"), pairs(MENTIONS))
def test_a_private_option_is_still_read(file, name):
    assert name in PRIVATE.findall((LIBRARY / file).read_text(encoding="utf-8"))


def test_the_documented_declarations_still_exist():
    assert DECLARATIONS - {*dir(transformers.PreTrainedModel), *dir(transformers.PreTrainedConfig)} == set()


def test_the_tables_list_what_hf_uses_and_no_more():
    used = set().union(*(names for file, names in private_names_by_file().items() if file.startswith("hf/")))
    assert used == {name for _, name in pairs(MEMBERS) + pairs(MENTIONS)}


def test_no_private_name_of_transformers_is_used_outside_hf():
    outside = {file: sorted(names) for file, names in private_names_by_file().items() if not file.startswith("hf/")}
    assert {file: names for file, names in outside.items() if names} == {}
