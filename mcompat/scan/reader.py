"""Follow a file's statements, to learn what it defines and under which conditions each use runs."""

from __future__ import annotations

import ast
import functools
from collections.abc import Callable, Sequence
from typing import Any

from mcompat.scan.expressions import ExpressionReader, last_name
from mcompat.scan.scopes import Keywords, Names, Scope, either, join
from mcompat.scan.terms import (
    Attr,
    Binding,
    Call,
    Class,
    Condition,
    Const,
    Function,
    Import,
    InstanceOf,
    Module,
    Op,
    Succeeds,
    Super,
    Term,
)

_Definition = ast.FunctionDef | ast.AsyncFunctionDef
_BINDINGS: dict[str, Binding] = {
    "staticmethod": "static",
    "classmethod": "class",
    **dict.fromkeys(["property", "cached_property", "setter", "deleter"], "property"),
}


def read_module(trees: Sequence[ast.Module], name: str, is_package: bool) -> Module:
    """`trees` holds a file, or a notebook's cells, of which one may stop and the next still run."""
    reader = _Reader(Module(name), name if is_package else name.rpartition(".")[0])
    for tree in trees:
        reader.block(tree.body)
    reader.module.names = reader.scope.names
    reader.finish_scope()
    return reader.module


def _parameters(node: ast.arguments) -> tuple[str, ...]:
    positional = [*node.posonlyargs, *node.args]
    required = len(positional) - len(node.defaults)
    parameters = [argument.arg + ("" if index < required else "=") for index, argument in enumerate(positional)]
    if node.posonlyargs:
        parameters.insert(len(node.posonlyargs), "/")
    if node.vararg or node.kwonlyargs:
        parameters.append("*args" if node.vararg else "*")
    for argument, default in zip(node.kwonlyargs, node.kw_defaults, strict=True):
        parameters.append(argument.arg + ("=" if default else ""))
    return (*parameters, "**kwargs") if node.kwarg else tuple(parameters)


def _turned_off(call: ast.AST | None, option: str) -> bool:
    keywords = call.keywords if isinstance(call, ast.Call) else []
    return any(k.arg == option and isinstance(k.value, ast.Constant) and not k.value.value for k in keywords)


def _fields(node: ast.ClassDef) -> tuple[str, ...] | None:
    decorator = next((decorator for decorator in node.decorator_list if last_name(decorator) == "dataclass"), None)
    if decorator is None or _turned_off(decorator, "init"):
        return None
    fields = []
    for line in node.body:
        if isinstance(line, ast.AnnAssign) and last_name(line.annotation) not in ("ClassVar", "KW_ONLY"):
            has_default = line.value is not None
            if isinstance(line.value, ast.Call) and last_name(line.value) == "field":
                if _turned_off(line.value, "init"):
                    continue
                has_default = any(keyword.arg in ("default", "default_factory") for keyword in line.value.keywords)
            fields.append(last_name(line.target) + ("=" if has_default else ""))
    return tuple(fields)


def _exceptions(nodes: Sequence[ast.expr | None]) -> frozenset[str]:
    parts = (part for node in nodes for part in (node.elts if isinstance(node, ast.Tuple) else [node]))
    return frozenset("Exception" if part is None else last_name(part).removeprefix("Base") for part in parts)


def _exits(statement: ast.stmt) -> bool:
    return (
        isinstance(statement, ast.Expr)
        and isinstance(statement.value, ast.Call)
        and last_name(statement.value) == "exit"
    )


def _fails(block: Sequence[ast.stmt]) -> bool:
    return isinstance(block[-1], ast.Raise) or _exits(block[-1])


class _Reader(ExpressionReader):
    """Each statement's reader returns True if control cannot reach the next statement."""

    def __init__(self, module: Module, package: str) -> None:
        super().__init__(module)
        self._package = package
        self._statements: dict[str, Callable[[Any], bool | None]] = {
            "Import": self._import,
            "ImportFrom": self._import_from,
            "Assign": self._assignment,
            "AnnAssign": self._annotated_assignment,
            "AugAssign": self._augmented_assignment,
            "Delete": self._delete,
            "Global": lambda node: self.scope.globals.update(node.names),
            "ClassDef": self._class,
            "If": self._if,
            "Assert": self._assert,
            "Match": self._match,
            "Return": self._return,
            "TypeAlias": lambda node: self.assign(node.name, None),
            **dict.fromkeys(["FunctionDef", "AsyncFunctionDef"], self._function),
            **dict.fromkeys(["Try", "TryStar"], self._try),
            **dict.fromkeys(["With", "AsyncWith"], self._with),
            **dict.fromkeys(["For", "AsyncFor", "While"], self._loop),
        }

    def block(self, statements: Sequence[ast.stmt]) -> bool:
        return any(self._statements.get(type(node).__name__, self._other)(node) for node in statements)

    def finish_scope(self) -> None:
        for read_body in self.scope.deferred:
            read_body()

    def _other(self, node: ast.stmt) -> bool:
        self.read(node)
        return isinstance(node, (ast.Raise, ast.Continue, ast.Break)) or _exits(node)

    def _return(self, node: ast.Return) -> bool:
        self.scope.returns.append(self.read(node.value))
        return True

    def _import(self, node: ast.Import) -> None:
        for alias in node.names:
            self.use("import", alias.lineno, Import(alias.name))
            top = alias.name.partition(".")[0]
            self.bind(alias.asname or top, Import(alias.name if alias.asname else top))

    def _import_from(self, node: ast.ImportFrom) -> None:
        parents = self._package.split(".") if node.level and self._package else []
        source = Import(".".join(filter(None, [*parents[: max(len(parents) - node.level + 1, 0)], node.module])))
        for alias in node.names:
            if alias.name == "*":
                self.use("import", alias.lineno, source)
                self.module.stars.append(source.module)
            else:
                term = Attr(source, alias.name)
                self.use("import", alias.lineno, term)
                self.bind(alias.asname or alias.name, term)
                self.lazy_annotations |= (source.module, alias.name) == ("__future__", "annotations")

    def _assignment(self, node: ast.Assign) -> None:
        term = self.read(node.value)
        for target in node.targets:
            self.assign(target, term)

    def _annotated_assignment(self, node: ast.AnnAssign) -> None:
        typed = self.instance(node.annotation)
        if node.value:
            term = self.read(node.value)
            keeps_value = term and not isinstance(term, Const) and not self.scope.is_class_body
            self.assign(node.target, term if keeps_value or last_name(node.annotation) == "bool" else typed)
        elif self.scope.is_class_body and self.scope.cls:
            self.scope.cls.attributes[last_name(node.target)] = typed

    def _augmented_assignment(self, node: ast.AugAssign) -> None:
        self.read(node.target)
        self.read(node.value)
        if isinstance(node.target, ast.Name):
            self.bind(node.target.id, None)

    def _delete(self, node: ast.Delete) -> None:
        for target in node.targets:
            if isinstance(target, ast.Name):
                self.scope.names.pop(target.id, None)
            elif isinstance(target, ast.Subscript) and isinstance(container := self.read(target.value), Keywords):
                self.forget_key(container, target.slice)

    def _class(self, node: ast.ClassDef) -> None:
        for decorator in node.decorator_list:
            self.read(decorator)
        bases = tuple(self.read(base.value if isinstance(base, ast.Subscript) else base) for base in node.bases)
        outer, name = self.scope, self.scope.prefix + node.name
        cls = Class(f"{self.module.name}:{name}", bases, fields=_fields(node))
        self.scope = Scope(outer.enclosing(), f"{name}.", cls, is_class_body=True)
        self.block(node.body)
        cls.members, self.scope = self.scope.names, outer
        self.bind(node.name, cls)
        if bases:
            self.use("override", node.lineno, cls)

    def _function(self, node: _Definition) -> None:
        for part in (*node.decorator_list, *node.args.defaults, *node.args.kw_defaults):
            self.read(part)
        binding: Binding = next((_BINDINGS[n] for n in map(last_name, node.decorator_list) if n in _BINDINGS), "plain")
        name = self.scope.prefix + node.name
        function = Function(f"{self.module.name}:{name}", _parameters(node.args), binding, self.instance(node.returns))
        function.abstract = "abstractmethod" in map(last_name, node.decorator_list)
        for decorator in node.decorator_list:
            if isinstance(decorator, ast.Call) and last_name(decorator) == "copy_signature" and not decorator.keywords:
                function.forwards_to = self.read(decorator.args[0]) if decorator.args else None

        cls = self.scope.cls
        scope = Scope(self.scope.enclosing(), f"{name}.<locals>.", cls)
        positional = [*node.args.posonlyargs, *node.args.args]
        scope.names = {part.arg: self.instance(part.annotation) for part in (*positional, *node.args.kwonlyargs)}
        scope.names.update({part.arg: None for part in (node.args.vararg, node.args.kwarg) if part})
        if self.scope.is_class_body and cls and positional and binding != "static":
            # `cls` is left unknown: it is often a subclass with a constructor of its own.
            scope.names[positional[0].arg] = None if binding == "class" or node.name == "__new__" else InstanceOf(cls)
        if self.scope.is_class_body and cls and cls.bases:
            self.use("override", node.lineno, Call(Attr(Super(cls), node.name), (function,)), node.name)
        self.scope.enclosing().deferred.append(functools.partial(self._body, node, function, scope, self.conditions))
        self.bind(node.name, function)

    def _body(self, node: _Definition, function: Function, scope: Scope, conditions: tuple[Condition, ...]) -> None:
        self.scope, self.conditions, self.caught = scope, conditions, ()
        self.block(node.body)
        if scope.returns and (function.returns is None or last_name(node.returns) in ("bool", "str", "Version")):
            function.returns = functools.reduce(functools.partial(either, None), scope.returns)
        self.finish_scope()

    def _branch(self, start: Names, test: Term | None, outcome: bool, block: Sequence[ast.stmt]) -> Names | None:
        """The names after `block`, or None if control does not come out of it."""
        self.scope.names = dict(start)
        with self.assuming(test, outcome):
            return None if self.block(block) else self.scope.names

    def _join(self, test: Term | None, then: Names | None, otherwise: Names | None) -> bool:
        if then is not None and otherwise is not None:
            self.scope.names = join(test, then, otherwise)
        elif (survivor := otherwise if then is None else then) is not None:
            self.scope.names = survivor
            self.assume(test, then is not None)
        return then is None and otherwise is None

    def _if(self, node: ast.If) -> bool:
        start = self.scope.names
        if last_name(node.test) == "TYPE_CHECKING":
            count = len(self.module.uses)
            self.scope.typing_only.update(self._branch(start, None, True, node.body) or {})
            del self.module.uses[count:]
            self.scope.names = start
            return self.block(node.orelse)
        test = self.read(node.test)
        if test and _fails(node.body):
            self.use("check", node.lineno, Op("Not", (test,)), f"not ({ast.unparse(node.test)})")
        elif test and node.orelse and _fails(node.orelse):
            self.use("check", node.lineno, test, ast.unparse(node.test))
        return self._join(
            test, self._branch(start, test, True, node.body), self._branch(start, test, False, node.orelse)
        )

    def _assert(self, node: ast.Assert) -> None:
        if test := self.read(node.test):
            self.use("check", node.lineno, test, ast.unparse(node.test))
            self.assume(test, True)

    def _try(self, node: ast.Try) -> bool:
        start, outer, count = self.scope.names, self.caught, len(self.module.uses)
        # A handler that only raises again protects nothing.
        self.caught = (*outer, _exceptions([handler.type for handler in node.handlers if not _fails(handler.body)]))
        passed = self._branch(start, None, True, node.body)
        handled = _exceptions([handler.type for handler in node.handlers])
        test = Succeeds(self.module.uses[count:], handled, len(self.caught)) if handled else None
        self.caught = outer
        if passed is not None:
            passed = self._branch(passed, test, True, node.orelse)
        failed = None
        for handler in node.handlers:
            names = self._branch({**start, handler.name: None} if handler.name else start, test, False, handler.body)
            if names is not None:
                names.pop(handler.name or "", None)
                failed = names if failed is None else join(None, failed, names)
        before = self.conditions
        ends = self._join(test, passed, failed)
        after, self.conditions = self.conditions, before
        ends |= self.block(node.finalbody)
        self.conditions = after
        return ends

    def _with(self, node: ast.With) -> bool:
        outer = self.caught
        for item in node.items:
            self.read(item.context_expr)
            if item.optional_vars:
                self.assign(item.optional_vars, None)
            if isinstance(item.context_expr, ast.Call) and last_name(item.context_expr) in ("suppress", "raises"):
                self.caught += (_exceptions(item.context_expr.args),)
        ends = self.block(node.body) and self.caught is outer
        self.caught = outer
        return ends

    def _loop(self, node: ast.For | ast.While) -> None:
        test = None
        if isinstance(node, ast.While):
            test = self.read(node.test)
        else:
            self.read(node.iter)
            self.assign(node.target, None)
        for block, condition in ((node.body, test), (node.orelse, None)):
            self._perhaps(block, condition)

    def _match(self, node: ast.Match) -> None:
        self.read(node.subject)
        for case in node.cases:
            for part in ast.walk(case.pattern):
                if isinstance(part, ast.MatchValue):
                    self.read(part.value)
                elif name := getattr(part, "name", None) or getattr(part, "rest", None):
                    self.bind(name, None)
            self._perhaps(case.body, self.read(case.guard))

    def _perhaps(self, block: Sequence[ast.stmt], test: Term | None) -> None:
        if block:
            start = self.scope.names
            self._branch(start, test, True, block)
            self.scope.names = join(None, self.scope.names, start)
