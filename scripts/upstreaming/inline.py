"""Writes a seam's wrapper into the function that it wraps, with direct calls in the place of its hooks."""

import ast
import copy
import re
import textwrap
from ast import Assign, Attribute, Call, Constant, Expr, Name, Starred, Tuple
from collections.abc import Callable, Mapping

from tensorrt_llm_ext.seams.source import Function, Site

from .draft import Draft, Splice, around, by_yapf, parameters, start_of_body, variables

_BODY = "_wrapped_body_"
Changed = ast.AST | list[ast.stmt]


def mapped(node: ast.AST, change: Callable[[ast.AST], Changed]) -> Changed:
    """A copy in which `change` has seen each node, the innermost first. Statements keep their comments."""
    node = copy.copy(node)
    for field, value in ast.iter_fields(node):
        parts = (mapped(each, change) if isinstance(each, ast.AST) else each for each in _listed(value))
        parts = [one for part in parts for one in _listed(part)]
        setattr(node, field, parts if isinstance(value, list) else parts[0])
    found = change(node)
    for first in _listed(found)[: hasattr(node, "comment")]:
        first.comment = node.comment
    return found


def renamed(node: ast.AST, names: Mapping[str, str]) -> ast.AST:
    def rename(each: ast.AST) -> ast.AST:
        vars(each).update({"id": names.get(each.id, each.id)} if isinstance(each, Name) else {})
        return each

    return mapped(node, rename)


def text_of(*statements: ast.stmt) -> str:
    def spelled(node: ast.AST) -> Changed:
        if isinstance(node, Call) and [*map(type, node.args + node.keywords)] == [ast.GeneratorExp]:
            return Name(ast.unparse(node.func) + ast.unparse(node.args[0]))  # without double brackets
        return [Expr(Name(f"# {node.comment}")), node] if hasattr(node, "comment") else node

    return ast.unparse(ast.fix_missing_locations(mapped(ast.Module([*statements], []), spelled))) + "\n"


def direct(function: ast.FunctionDef, lines: list[str], hooks: Mapping[str, tuple[str, ...]]) -> ast.AST:
    """`hooks`: by name, what the handlers of each are called in the fork, in their order."""

    def resolve(node: ast.AST) -> Changed:
        if isinstance(node, ast.stmt) and node.lineno > function.lineno:
            above, own = lines[node.lineno - 2 : node.lineno]
            beside = re.search(r"  # (?!type:|noqa)(.*)", own)
            if found := re.match(r' *(?:# |""")([^"\n]+)', above) or beside:
                node.comment = found[1]
        if isinstance(node, Name) and node.id in hooks:
            node = Tuple([*map(Name, hooks[node.id])])
            node.are_handlers = True
        return [] if isinstance(node, Expr) and isinstance(node.value, Constant) else _simplified(node)

    return mapped(function, resolve)


def settled(statement: ast.stmt, answers: Mapping[str, bool]) -> str:
    """With the answers in the place of calls that ask what this version does."""

    def answer(node: ast.AST) -> Changed:
        name = ast.unparse(node).removeprefix("shapes.") if isinstance(node, Call) else ""
        return Constant(answers[name]) if name in answers else _simplified(node)

    return textwrap.indent(text_of(*_listed(mapped(statement, answer))).lstrip(), " " * statement.col_offset)


def _simplified(node: ast.AST) -> Changed:
    match node:
        case Attribute(Tuple(are_handlers=True) as value, "handlers") | Call(Name("cast"), [_, value]):
            return value
        case Expr(Call(Name("tell"), [Tuple(handlers), *args], keywords)):
            return [Expr(Call(handler, args, keywords)) for handler in handlers]
        case Call(Name("within"), [Tuple(handlers), *args], keywords):
            scopes = [Call(handler, args, keywords) for handler in handlers] or [Name("NOTHING")]
            return Call(Name("nested"), scopes, []) if scopes[1:] else scopes[0]
        case Call(Name("any" | "all"), [ast.GeneratorExp(test, [ast.comprehension(Name(name), Tuple(one))])]):
            return renamed(test, {name: one[0].id}) if [*map(type, one)] == [Name] else node
        case ast.For(Name(name), Tuple(handlers, are_handlers=True), body, []):
            if not any(isinstance(each, (ast.Break, ast.Continue)) for each in ast.walk(node)):
                return [renamed(each, {name: handler.id}) for handler in handlers for each in body]
        case ast.If(Tuple(value) | Constant(value)) | ast.IfExp(Tuple(value) | Constant(value)):
            return node.body if value else node.orelse
        case ast.UnaryOp(ast.Not(), Constant(value)):
            return Constant(not value)
        case ast.BoolOp(ast.And(), [*rest, Constant(bool() as last)]):
            return ast.BoolOp(ast.And(), rest) if last and rest[1:] else rest[0] if last else Constant(False)
        case ast.If(test, [], orelse):
            return ast.If(test, [ast.Pass()], orelse) if orelse or variables(test, context=ast.Store) else []
        case ast.With([ast.withitem(Name("NOTHING"))], body) | ast.With(_, [] as body):
            return body
        case ast.Try(body, [] | [ast.ExceptHandler(body=[ast.Raise(None)])], [], []):
            return body
        case ast.AnnAssign(target, _, value) if value:
            return Assign([target], value)
        case Assign([Tuple(targets)], Tuple(values)):
            if {*variables(*targets[:-1])}.isdisjoint(variables(*values[1:])):
                return [Assign([target], value) for target, value in zip(targets, values, strict=True)]
    return node


def fitted(wrapper: ast.FunctionDef, function: ast.FunctionDef) -> ast.FunctionDef:
    """The wrapper in the function's own terms, without the variables that it then has no use for."""
    (call, instance, *named), own = (each.arg for each in wrapper.args.args), function.args
    positional = [each.arg for each in own.posonlyargs + own.args if each.arg != "self"]
    keywords = [each.arg for each in own.kwonlyargs]

    def bound(node: ast.AST) -> ast.AST:
        match node:
            case ast.IfExp(test, _, Name() as parameter) if "args" in variables(test):
                return parameter
            case Call(Attribute(Name("kwargs"), "get"), [key]) | ast.Subscript(Name("kwargs"), key):
                return Name(key.value, getattr(node, "ctx", ast.Load()))
            case Call(Name(name), args, given) if name == _BODY:
                node.args = [each for each in args if ast.unparse(each) != "*args"]
                values = {name: Name(name) for name in keywords} | {each.arg: each.value for each in given}
                node.keywords = [ast.keyword(name, values[name]) for name in keywords]
                node.keywords += [ast.keyword(None, Name(each.arg)) for each in [own.kwarg] if each]
                if Starred not in map(type, node.args):
                    values |= zip(positional, node.args, strict=False)
                    texts = ((name, ast.unparse(value)) for name, value in values.items() if name)
                    node.changes = [f"{name} = {text}\n" for name, text in texts if text != name]
                rest = positional[len(node.args if hasattr(node, "changes") else named) :]
                node.args += [values.get(name, Name(name)) for name in rest]
                node.args += [Starred(Name(each.arg)) for each in [own.vararg] if each]
        return node

    def needed(node: ast.AST) -> Changed:
        is_pure = isinstance(node, Assign) and re.fullmatch(r"(\w+) = (len\(\w+\)|[\w ]+)\n", text_of(node))
        return [] if is_pure and is_pure[1] not in variables(wrapper, context=ast.Load) else node

    theirs = {call: _BODY, instance: "self", **dict(zip(named, positional, strict=False))}
    if "self" in parameters(wrapper):  # a class within it has its own
        wrapper.body.insert(0, Assign([Name(instance, ast.Store())], Name(theirs.pop(instance))))
    return mapped(wrapper := mapped(renamed(wrapper, theirs), bound), needed)


def splices(draft: Draft, site: Site, wrapper: ast.FunctionDef) -> list[Splice]:
    """`wrapper` is `fitted`, unless the site is an import."""
    module, lines, function = draft.definition(site.target)
    if not isinstance(function, Function):
        return _for_calls(draft.parse(module), lines, site.path[0], wrapper)
    if found := _in_place(lines, function, wrapper):
        return found
    name, inner, indent = f"_{function.name.strip('_')}_impl", copy.copy(function), function.col_offset
    if re.search(rf"(super\(\)|[A-Z]\w+)\.{function.name}\(", ast.unparse(function)):  # that may be split too
        name = f"_{re.match('.[a-z]*', site.path[0])[0].lower()}{name}"
    owner = "self." if parameters(function)[:1] == ["self"] else f"{site.path[0]}." * bool(indent)
    # The wrapper stood outside the decorators, so those that do something go with the body.
    moved = [each for each in function.decorator_list if not re.match("override|nvtx", ast.unparse(each))]
    gone = [(each.lineno - 1, each.end_lineno, "") for each in moved if variables(each) != ["staticmethod"]]
    inner.name, inner.body, inner.decorator_list = name, [ast.Pass()], moved
    header = by_yapf(text_of(inner), indent).rpartition(" " * (indent + 4) + "pass")[0]
    front = by_yapf(text_of(*wrapper.body).replace(_BODY, owner + name), indent + 4)
    line, at = start_of_body(lines, function), function.lineno - 1
    own = lines[at].replace("async def", "def", type(wrapper) is ast.FunctionDef)  # it hands the coroutine on
    return [*gone, (at, at + 1, own), (line, line, front + "\n" * (1 if indent else 2) + header)]


def _in_place(lines: list[str], function: ast.FunctionDef, wrapper: ast.FunctionDef) -> list[Splice]:
    """Nothing if the wrapper's statements can't stand round the body as it is, without indenting it."""
    call = next((node for node in ast.walk(wrapper) if hasattr(node, "changes")), None)
    if variables(wrapper).count(_BODY) != 1 or not call or type(function) is not type(wrapper):
        return []
    code, called, last = text_of(*wrapper.body), ast.unparse(call), function.body[-1]
    start, stop = start_of_body(lines, function), last.end_lineno
    if function.body == [last] and isinstance(last, ast.Return) and not call.changes:
        code = ast.unparse(ast.parse(code.replace(called, f"({ast.unparse(last.value)})")))
        return [(start, stop, by_yapf(f"{code}\n", last.col_offset))]
    if not (found := re.search(rf"^(?:return |(\w+) = )?{re.escape(called)}\n", code, re.MULTILINE)):
        return []
    result, before, after = found[1], code[: found.start()] + "".join(call.changes), code[found.end() :]
    # The body must not change what the wrapper reads later, nor see the wrapper's variables.
    clashes = {*re.findall(r"(?<![.\w])\w+", after)} & {*variables(function, context=ast.Store)}
    clashes |= {*variables(wrapper, context=ast.Store)} & {*variables(function)} - {*parameters(function)}
    if clashes - {result} or (after and _returns(function) != [last] * bool(result)):
        return []
    if result and isinstance(last.value, Name):
        after = re.sub(rf"(?<![.\w]){result}\b", last.value.id, after)
    elif result:
        own = textwrap.dedent("".join(lines[last.lineno - 1 : stop]))
        after = own.replace("return", f"{result} =", 1) + after
    gap, end = "\n" * bool(before and lines[start].strip()), last.lineno - 1 if result else stop
    return [*around(lines, start, end, f"{before}{gap}...\n{after}"), (end, stop, "")]


def _for_calls(top: ast.Module, lines: list[str], name: str, wrapper: ast.FunctionDef) -> list[Splice]:
    """An imported name is wrapped for this module's calls alone, so they go to a function beside them."""
    front = mapped(wrapper, lambda node: ast.arg(node.arg) if isinstance(node, ast.arg) else node)
    front, found = renamed(front, {front.args.args[0].arg: name}), []
    front.name, front.decorator_list = "_" + re.sub(r"\B([A-Z])", r"_\1", name).lower(), []
    front.args.args, front.returns = front.args.args[2:], None
    for node in ast.walk(top):
        if isinstance(node, (Assign, Expr, ast.Return)) and name in variables(node):
            own = re.sub(rf"\b{name}\(", f"{front.name}(", "".join(lines[node.lineno - 1 : node.end_lineno]))
            found.append((node.lineno - 1, node.end_lineno, by_yapf(textwrap.dedent(own), node.col_offset)))
    line = max(node.end_lineno for node in top.body if node.end_lineno <= min(found)[0])
    return [*found, (line, line, f"\n\n{by_yapf(text_of(front), 0)}")]


def _returns(node: ast.AST) -> list[ast.Return]:
    children = (child for child in ast.iter_child_nodes(node) if not isinstance(child, Function))
    inner = [each for child in children for each in _returns(child)]
    return [node] if isinstance(node, ast.Return) else inner


def _listed(value: object) -> list:
    return value if isinstance(value, list) else [value]
