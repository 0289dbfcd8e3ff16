"""The public Python API. It is read from the source, which every Python release shows alike."""

import ast
import inspect
import textwrap

import baton
from baton.api.options import Options
from baton.engines.logits_processors import ProcessorInfo
from tests.docs.markdown import sections

_WIDTH = 96


def python_api() -> str:
    public = {f"baton.{name}": getattr(baton, name) for name in baton.__all__}
    public |= {"Options": Options, "ProcessorInfo": ProcessorInfo}
    return "".join(_described(name, thing) for name, thing in public.items())


def _described(name: str, thing) -> str:
    source = textwrap.dedent(inspect.getsource(thing))
    (node,) = ast.parse(source).body
    if isinstance(node, ast.FunctionDef):
        return sections({f"`{name}`": _function(name, node)})
    lines = source.splitlines()
    text, methods = ast.get_docstring(node) + "\n\n", {}
    if fields := [each for each in node.body if isinstance(each, ast.AnnAssign)]:
        written = lines[fields[0].lineno - 1 : fields[-1].end_lineno]  # with their comments
        text += _code(textwrap.dedent("\n".join(written)))
    for each in node.body:  # of overloads, the implementation comes last and so stays
        if isinstance(each, ast.FunctionDef) and each.name == "__init__":
            each.returns = None
            text += _function(name, each)
        elif isinstance(each, ast.FunctionDef) and not each.name.startswith("_"):
            methods[f"`{node.name}.{each.name}`"] = _function(each.name, each)
    return sections({f"`{name}`": text}) + sections(methods, level=3)


def _function(name: str, node: ast.FunctionDef) -> str:
    parameters = []
    for piece in ast.unparse(node.args).replace("=", " = ").split(", "):
        if parameters and parameters[-1].count("[") > parameters[-1].count("]"):
            parameters[-1] += f", {piece}"  # that comma was inside a type
        elif piece != "self":
            parameters.append(piece)
    result = f" -> {ast.unparse(node.returns)}" if node.returns else ""
    signature = f"{name}({', '.join(parameters)}){result}"
    if len(signature) > _WIDTH:
        signature = f"{name}(\n" + "".join(f"    {each},\n" for each in parameters) + f"){result}"
    return _code(signature) + "\n" + (ast.get_docstring(node) or "")


def _code(text: str) -> str:
    return f"```python\n{text}\n```\n"
