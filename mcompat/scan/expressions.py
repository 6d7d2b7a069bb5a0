"""Turn expressions into terms, and note each use of a name on the way."""

from __future__ import annotations

import ast
import builtins
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from typing import Any

from mcompat.scan.scopes import Keywords, Scope, either
from mcompat.scan.terms import (
    UNBOUND,
    Attr,
    Call,
    Choice,
    Condition,
    Const,
    Function,
    Import,
    InstanceOf,
    Kind,
    Module,
    Op,
    Super,
    Term,
    Use,
)

_BUILTINS = {name: Import(f"builtins.{name}") for name in dir(builtins) if not name.startswith("_")}
_SETTERS = ("register_buffer", "register_parameter", "add_module")
_Comprehension = ast.ListComp | ast.SetComp | ast.GeneratorExp | ast.DictComp


def last_name(node: ast.AST | None) -> str:
    """`c`, for `c`, `a.b.c`, `c(...)` and `c[...]`."""
    if isinstance(node, (ast.Call, ast.Subscript)):
        return last_name(node.func if isinstance(node, ast.Call) else node.value)
    return node.attr if isinstance(node, ast.Attribute) else node.id if isinstance(node, ast.Name) else ""


def _text(node: ast.AST | None) -> str | None:
    return node.value if isinstance(node, ast.Constant) and isinstance(node.value, str) else None


class ExpressionReader:
    def __init__(self, module: Module) -> None:
        self.module = module
        self.scope = Scope()
        self.conditions: tuple[Condition, ...] = ()
        self.caught: tuple[frozenset[str], ...] = ()
        self.lazy_annotations = False
        self._readers: dict[type, Callable[[Any], Term | None]] = {
            ast.Constant: lambda node: Const(node.value),
            ast.Name: self._name,
            ast.Attribute: self._attribute,
            ast.Call: self._call,
            ast.BoolOp: self._boolean,
            ast.UnaryOp: lambda node: self._operator(node.op, [node.operand]),
            ast.Compare: self._comparison,
            ast.IfExp: self._conditional,
            ast.Subscript: lambda node: self._operator(node, [node.value, node.slice]),
            ast.Slice: lambda node: self._operator(node, [node.lower, node.upper, node.step]),
            ast.Dict: self._dictionary,
            ast.NamedExpr: self._walrus,
            ast.Lambda: self._lambda,
            **dict.fromkeys([ast.Tuple, ast.List, ast.Set], lambda node: self._operator(node, node.elts)),
            **dict.fromkeys([ast.ListComp, ast.SetComp, ast.GeneratorExp, ast.DictComp], self._comprehension),
        }

    def read(self, node: ast.AST | None) -> Term | None:
        if node is None:
            return Const(None)
        if reader := self._readers.get(type(node)):
            return reader(node)
        for child in ast.iter_child_nodes(node):
            self.read(child)
        return None

    def use(self, kind: Kind, line: int, term: Term, name: str = "") -> None:
        self.module.uses.append(Use(kind, line, term, name, self.conditions, self.caught))

    def assume(self, test: Term | None, outcome: bool) -> None:
        if test is not None:
            self.conditions += ((test, outcome),)

    @contextmanager
    def assuming(self, test: Term | None = None, outcome: bool = True) -> Iterator[None]:
        before = self.conditions
        self.assume(test, outcome)
        yield
        self.conditions = before

    def bind(self, name: str, term: Term | None) -> None:
        self.scope.names[name] = term
        if name in self.scope.globals:
            self.module.names[name] = either(None, term, self.module.names.get(name, UNBOUND))

    def assign(self, target: ast.AST, term: Term | None) -> None:
        if isinstance(target, ast.Name):
            self.bind(target.id, term)
        elif isinstance(target, ast.Attribute):
            self._set_attribute(self.read(target.value), target.attr, term, target.lineno)
        elif isinstance(target, ast.Subscript):
            container, key = self.read(target.value), _text(target.slice)
            self.read(target.slice)
            if isinstance(container, Keywords) and key:
                container.keys.append((key, target.lineno, self.conditions))
        elif isinstance(target, (ast.Tuple, ast.List)):
            plain = term and not any(isinstance(part, ast.Starred) for part in target.elts)
            for index, part in enumerate(target.elts):
                self.assign(part, Op("Subscript", (term, Const(index))) if plain else None)
        elif isinstance(target, ast.Starred):
            self.assign(target.value, None)

    def _set_attribute(self, owner: Term | None, name: str, term: Term | None, line: int) -> None:
        if isinstance(owner, InstanceOf) and (cls := self.scope.cls) and owner.cls is cls:
            if name in cls.attributes:
                tests = (test if outcome else Op("Not", (test,)) for test, outcome in self.conditions)
                term = Choice(Op("And", tuple(tests)) if self.conditions else None, term, cls.attributes[name])
            cls.attributes[name] = term
        else:
            self.use("assignment", line, owner or UNBOUND, name)
            if owner and isinstance(term, (Function, Attr)):
                self.use("override", line, Call(Attr(owner, name), (term,)), name)

    def instance(self, annotation: ast.expr | None) -> Term | None:
        """A value of the annotated type, if that is one class or an optional one."""
        if annotation is None:
            return None
        if not self.lazy_annotations:
            self.read(annotation)
        cls = self._annotated_class(annotation)
        return cls and InstanceOf(cls)

    def _annotated_class(self, node: ast.expr) -> Term | None:
        if text := _text(node):
            try:
                return self._annotated_class(ast.parse(text.strip(), mode="eval").body)
            except (SyntaxError, ValueError):
                return None
        if isinstance(node, ast.Name):
            return self._name(node)
        if isinstance(node, ast.Attribute):
            base = self._annotated_class(node.value)
            return base and Attr(base, node.attr)
        options = []
        if isinstance(node, ast.BinOp):
            options = [node.left, node.right]
        elif isinstance(node, ast.Subscript) and last_name(node) in ("Optional", "Union"):
            options = node.slice.elts if isinstance(node.slice, ast.Tuple) else [node.slice]
        options = [option for option in options if not (isinstance(option, ast.Constant) and option.value is None)]
        return self._annotated_class(options[0]) if len(options) == 1 else None

    def _name(self, node: ast.Name) -> Term | None:
        term = self.scope.lookup(node.id)
        if term is not UNBOUND:
            return term
        return _BUILTINS.get(node.id) or (Attr(Import(self.module.name), node.id) if self.module.stars else None)

    def _attribute(self, node: ast.Attribute) -> Term | None:
        base = self.read(node.value)
        (base.cls.extended if isinstance(base, Super) else self.module.attributes_read).add(node.attr)
        if base is None:
            return None
        term = Attr(base, node.attr)
        self.use("attribute", node.end_lineno or node.lineno, term)
        return term

    def _operator(self, operator: ast.AST, operands: Iterable[ast.expr | None]) -> Term | None:
        terms = tuple(map(self.read, operands))
        return Op(type(operator).__name__, terms) if any(terms) else None

    def _boolean(self, node: ast.BoolOp) -> Term | None:
        terms = []
        with self.assuming():
            for value in node.values:
                terms.append(self.read(value))
                self.assume(terms[-1], isinstance(node.op, ast.And))
        return Op(type(node.op).__name__, tuple(terms)) if any(terms) else None

    def _comparison(self, node: ast.Compare) -> Term | None:
        terms = [self.read(operand) for operand in (node.left, *node.comparators)]
        pairs = tuple(Op(type(op).__name__, (terms[index], terms[index + 1])) for index, op in enumerate(node.ops))
        return pairs[0] if len(pairs) == 1 else Op("And", pairs)

    def _conditional(self, node: ast.IfExp) -> Term | None:
        test = self.read(node.test)
        with self.assuming(test, True):
            then = self.read(node.body)
        with self.assuming(test, False):
            return either(test, then, self.read(node.orelse))

    def _walrus(self, node: ast.NamedExpr) -> Term | None:
        term = self.read(node.value)
        self.assign(node.target, term)
        return term

    @contextmanager
    def _inner_scope(self) -> Iterator[None]:
        outer, self.scope = self.scope, Scope(self.scope, cls=self.scope.cls)
        with self.assuming():
            yield
        self.scope = outer

    def _lambda(self, node: ast.Lambda) -> None:
        with self._inner_scope():
            self.scope.names = {part.arg: None for part in ast.walk(node.args) if isinstance(part, ast.arg)}
            self.read(node.body)

    def _comprehension(self, node: _Comprehension) -> Term | None:
        with self._inner_scope():
            for generator in node.generators:
                source = self.read(generator.iter)
                self.assign(generator.target, None)
                for test in generator.ifs:
                    self.assume(self.read(test), True)
            element = node.key if isinstance(node, ast.DictComp) else node.elt
            self.read(element)
            if isinstance(node, ast.DictComp):
                self.read(node.value)
        # Version checks use two forms: `f.name for f in fields(C)` and `int(part) for part in text.split(".")`.
        if len(node.generators) == 1 and not generator.ifs:
            if isinstance(element, ast.Attribute) and element.attr == "name":
                return Call(_BUILTINS["list"], (source,))
            if isinstance(element, ast.Call) and last_name(element) == "int":
                return Call(_BUILTINS["map"], (_BUILTINS["int"], source))
        return source and Op("Comprehension", (source,))

    def _dictionary(self, node: ast.Dict) -> Term:
        keys = []
        for key, value in zip(node.keys, node.values, strict=True):
            self.read(key)
            term = self.read(value)
            if key is None and isinstance(term, Keywords):
                keys += term.keys
            elif key and (name := _text(key)):
                keys.append((name, key.lineno, self.conditions))
        return Keywords(keys)

    def _call(self, node: ast.Call) -> Term | None:
        function = self.read(node.func)
        arguments = tuple(map(self.read, node.args))
        named = []
        for keyword in node.keywords:
            value = self.read(keyword.value)
            if keyword.arg:
                named.append((keyword.arg, keyword.lineno, self.conditions))
            elif isinstance(value, Keywords):
                named += value.keys
        passed = [argument for argument in arguments if isinstance(argument, Keywords)]

        if function is _BUILTINS["dict"]:
            return Keywords([*(key for argument in passed for key in argument.keys), *named])
        if isinstance(function, Attr) and isinstance(function.base, Keywords):
            if function.name == "update":
                function.base.keys += [*(key for argument in passed for key in argument.keys), *named]
            elif function.name in ("pop", "clear"):
                self.forget_key(function.base, node.args[0] if node.args else None)
            return None
        if not (isinstance(function, Import) and function.module.startswith("builtins.")):
            for argument in passed:  # the callee may remove what the release lacks
                argument.keys.clear()
        if function is _BUILTINS["super"]:
            return Super(self.scope.cls) if self.scope.cls and self._means_own_class(node) else None
        self._note_dynamic_attribute(node, function, arguments)

        unpacks = any(isinstance(a, ast.Starred) for a in node.args) or not all(k.arg for k in node.keywords)
        keywords = tuple(keyword.arg for keyword in node.keywords if keyword.arg)
        call = Call(function, arguments, keywords, unpacks, tuple(map(last_name, node.args)))
        self._note_call(node, call, named)
        return call if function or any(arguments) else None

    def _means_own_class(self, node: ast.Call) -> bool:
        return not node.args or (isinstance(node.args[0], ast.Name) and self._name(node.args[0]) is self.scope.cls)

    @staticmethod
    def forget_key(dictionary: Keywords, key: ast.AST | None) -> None:
        name = _text(key)
        dictionary.keys[:] = [entry for entry in dictionary.keys if name and entry[0] != name]

    def _note_dynamic_attribute(self, node: ast.Call, function: Term | None, terms: tuple[Term | None, ...]) -> None:
        texts = [*map(_text, node.args[:2]), None, None]
        if function is _BUILTINS["setattr"] and texts[1]:
            self._set_attribute(terms[0], texts[1], None, node.lineno)
        elif function is _BUILTINS["getattr"] and texts[1] and terms[0] and len(terms) == 2:
            self.use("attribute", node.lineno, Attr(terms[0], texts[1]))
        elif isinstance(function, Attr) and function.name in _SETTERS and texts[0]:
            self._set_attribute(function.base, texts[0], None, node.lineno)
        elif last_name(node) == "import_module" and texts[0]:
            self.use("import", node.lineno, Import(texts[0]))

    def _note_call(self, node: ast.Call, call: Call, named: list[tuple[str, int, tuple[Condition, ...]]]) -> None:
        callee = call.function
        if callee:
            self.use("arguments", node.lineno, call, last_name(node))
        if isinstance(callee, Attr) and call.arguments and (first := call.arguments[0]):
            if callee.name == "partial":
                callee = first
            elif callee.name == "replace" and isinstance(callee.base, Import) and callee.base.module == "dataclasses":
                callee = Attr(first, "__class__")
        for name, line, conditions in named if callee else ():
            own = tuple(condition for condition in conditions if condition not in self.conditions)
            self.module.uses.append(
                Use("keyword", line, callee or UNBOUND, name, self.conditions + own, self.caught, certain=not own)
            )
