"""Follows logits through the source of a `forward` that neither PyTorch nor Transformers ships.

Such code may do anything, and `Pending` logits and a `StandIn` do not pass for the real things
everywhere. So it gets them only if every use is one of the few that are known here.
"""

import ast
import inspect
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn import functional as F

from .binding import Unfit
from .code import calls_in, innermost, names_in, tree_of, values_of

Path = tuple[str, ...]

NOTED_METHODS = frozenset("view reshape flatten contiguous float to tanh".split())
WITH_KEYWORDS = ("flatten", "to")
FACTS = frozenset("shape size ndim dtype device".split())
OBSTACLES = frozenset("super locals vars eval exec __class__ __dict__".split())


class Flow(NamedTuple):
    head: Path
    criteria: frozenset[Path]
    """The `nn.CrossEntropyLoss` modules that get its logits. () is one that `forward` makes."""
    returns_logits: bool


def flow_of(module: nn.Module) -> Flow | None:
    """None unless it has a `Linear`, and its `forward` mentions cross-entropy."""
    forward = innermost(type(module).forward)
    names = names_in(forward)
    mentioned = [*map(forward.__globals__.get, names)]
    mentioned += [type(child) for name, child in module.named_children() if name in names]
    is_named = any(x is F.cross_entropy or x is nn.CrossEntropyLoss for x in mentioned)
    if not (is_named or names & {"cross_entropy", "CrossEntropyLoss"}):
        return None
    members = dict(module.named_modules(remove_duplicate=False))
    linears = [tuple(name.split(".")) for name, m in members.items() if isinstance(m, nn.Linear)]
    if not linears:
        return None
    if found := names & OBSTACLES:
        raise Unfit(f"its forward uses {min(found)}")
    tree, reason = tree_of(forward), "no nn.Linear that its forward calls feeds cross-entropy"
    calls = [call for _, call in calls_in(tree)]
    calls.sort(key=lambda call: (call.end_lineno, call.end_col_offset))
    called = [_path_of(call.func) for call in calls]
    paths = [path[1:] for path in called if path[:1] == forward.__code__.co_varnames[:1]]
    for index, head in enumerate(path for path in reversed(paths) if path in linears):
        follower = _Follower(module, forward, head)
        try:
            follower.run(tree.body)
        except Unfit as error:
            reason = reason if index else str(error)  # The last one is likeliest to be the head.
            continue
        if follower.has_loss:
            return Flow(head, frozenset(follower.criteria), follower.returns_logits)
    raise Unfit(reason)


def _path_of(node: ast.AST) -> Path:
    """The names in `a.b.c`. Empty for any other expression."""
    if isinstance(node, ast.Attribute) and (owner := _path_of(node.value)):
        return *owner, node.attr
    return (node.id,) if isinstance(node, ast.Name) else ()


class _Follower:
    def __init__(self, module: nn.Module, forward: Any, head: Path) -> None:
        self.module, self.forward, self.code = module, forward, forward.__code__
        self.head = (self.code.co_varnames[0], *head)
        self.holders: set[str] = set()
        """The variables that may hold the logits."""
        self.criteria: set[Path] = set()
        self.has_loss = self.returns_logits = False

    def run(self, statements: list[ast.stmt]) -> None:
        for statement in statements:
            match statement:
                case ast.Assign([ast.Name(name)], value) | ast.AnnAssign(
                    ast.Name(name), _, ast.expr() as value
                ) if name not in self.code.co_cellvars and name in self.code.co_varnames:
                    (self.holders.add if self.is_logits(value) else self.holders.discard)(name)
                case ast.If(test, body, orelse):
                    self.check(test)
                    other = set(self.holders)
                    self.run(body)
                    self.holders, other = other, self.holders
                    self.run(orelse)
                    self.holders |= other
                case ast.Return(ast.expr() as value):
                    self.returns_logits |= any([*map(self.is_logits, self.results_in(value))])
                case ast.Assign() | ast.AugAssign() | ast.Assert() | ast.Expr():
                    self.check(*ast.iter_child_nodes(statement))
                case _:
                    self.check_block(statement)

    def results_in(self, node: ast.expr) -> list[ast.expr]:
        match node:
            case ast.IfExp(test, body, orelse):
                self.check(test)
                return [*self.results_in(body), *self.results_in(orelse)]
            case ast.Tuple(items) | ast.Dict(_, items):
                self.check(*filter(None, getattr(node, "keys", ())))
                return items
            case ast.Call(function, args, keywords) if isinstance(self.value_of(function), type):
                kind = self.value_of(function)
                if issubclass(kind, dict) or (issubclass(kind, tuple) and hasattr(kind, "_make")):
                    return [*args, *[keyword.value for keyword in keywords]]
        return [node]

    def is_logits(self, node: ast.AST) -> bool:
        """Whether an expression may give pending logits. Raises if it misuses them."""
        if path := _path_of(node):
            if path == self.head[: len(path)]:
                raise Unfit(f"its forward passes {'.'.join(path)} on, or changes it")
            if path[0] in self.holders and len(path) > 1 and path[1] not in FACTS:
                raise self.misuse(node)
            return len(path) == 1 and path[0] in self.holders
        match node:
            case ast.Call(function, [input], []) if _path_of(function) == self.head:
                self.check(input)
                return True
            case ast.Call(function, [input, *args], keywords) if self.is_loss(function):
                self.has_loss |= self.is_logits(input)
                self.check(*args, *keywords, *[function] * isinstance(function, ast.Call))
            case ast.Call(function, [input], []) if self.value_of(function) is torch.tanh:
                return self.is_logits(input)
            case ast.Call(ast.Attribute(input, name), args, keywords) if name in NOTED_METHODS:
                self.check(
                    *args, *keywords, *[input] * bool(keywords and name not in WITH_KEYWORDS)
                )
                return self.is_logits(input)
            case ast.BinOp(left, ast.Mult() | ast.Div() as operator, right):
                if isinstance(operator, ast.Mult) and self.is_logits(right):
                    left, right = right, left
                is_learned = any(isinstance(self.value_of(x), Tensor) for x in ast.walk(right))
                self.check(right, *[left] * is_learned)
                return self.is_logits(left)
            case ast.Subscript(input, index, ast.Load()):
                self.check(index, *[input] * _may_choose_classes(index))
                return self.is_logits(input)
            case ast.Lambda() | ast.GeneratorExp() | ast.NamedExpr():
                self.check_block(node)
            case _:
                self.check(*ast.iter_child_nodes(node))
        return False

    def check(self, *nodes: ast.AST) -> None:
        for node in nodes:
            if self.is_logits(node):
                raise self.misuse(node)

    def check_block(self, node: ast.AST) -> None:
        """Code that may run again, later or under another autocast has no use of the logits."""
        for inner in ast.walk(node):
            if _path_of(inner) == self.head or getattr(inner, "id", None) in self.holders:
                raise self.misuse(inner)
        self.check(*ast.iter_child_nodes(node))

    def misuse(self, node: Any) -> Unfit:
        line = self.code.co_firstlineno + node.lineno - _first_line(tree_of(self.forward))
        return Unfit(f"line {line} does more with the logits than a fused loss can")

    def is_loss(self, function: ast.expr) -> bool:
        path, value = _path_of(function), self.value_of(function)
        if type(value) is nn.CrossEntropyLoss and path[0] == self.head[0]:
            self.criteria.add(path[1:])
            return True
        made: list[Any] = values_of(tree_of(self.forward), path[0]) if len(path) == 1 else []
        kinds = [isinstance(x, ast.Call) and self.value_of(x.func) for x in made or [function]]
        if all(kind is nn.CrossEntropyLoss for kind in kinds):
            self.criteria.add(())
            return True
        return value is F.cross_entropy

    def value_of(self, node: ast.AST) -> Any:
        """That of a global or of the module's member, found without running a property."""
        root, *names = _path_of(node) or ("",)
        is_local = root in self.code.co_varnames + self.code.co_cellvars + self.code.co_freevars
        known = self.forward.__builtins__ | self.forward.__globals__
        value = self.module if root == self.head[0] else None if is_local else known.get(root)
        for name in names:
            is_property = inspect.getattr_static(type(value), name, None) is not None
            is_readable = isinstance(value, ModuleType | nn.Module) and not is_property
            value = getattr(value, name, None) if is_readable else None
        return value


def _first_line(tree: ast.FunctionDef) -> int:
    return min([tree.lineno, *[decorator.lineno for decorator in tree.decorator_list]])


def _may_choose_classes(index: ast.expr) -> bool:
    """As `[..., :5]` and `[:, :, :5]` do."""
    items = [ast.unparse(item) for item in getattr(index, "elts", [index])]
    return items[-1] not in (":", "...") and (len(items) > 2 or "..." in items)
