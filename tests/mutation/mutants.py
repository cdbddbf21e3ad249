"""Small changes to a source file, each of which a test should notice."""

import ast
import copy
from dataclasses import dataclass

SWAPS = {
    ast.Add: ast.Sub,
    ast.Sub: ast.Add,
    ast.Mult: ast.Div,
    ast.Div: ast.Mult,
    ast.BitAnd: ast.BitOr,
    ast.BitOr: ast.BitAnd,
    ast.And: ast.Or,
    ast.Or: ast.And,
    ast.Lt: ast.GtE,
    ast.LtE: ast.Gt,
    ast.Gt: ast.LtE,
    ast.GtE: ast.Lt,
    ast.Eq: ast.NotEq,
    ast.NotEq: ast.Eq,
    ast.Is: ast.IsNot,
    ast.IsNot: ast.Is,
    ast.In: ast.NotIn,
    ast.NotIn: ast.In,
}
# The guards that the laws rest on. A mutant leaves one out: f(x, ...) or x.f(...) becomes x.
WRAPPERS = {
    "blank",
    "within",
    "bound",
    "clamp_log_ratio",
    "widen",
    "constant",
    "at_least_one",
    "_finite",
}
METHODS = {"detach", "clamp", "clamp_min", "clamp_max", "masked_fill", "abs", "only", "nan_to_num"}

IDLE_OPTIONS = {"strict", "stacklevel", "non_blocking"}  # no result depends on these


@dataclass
class Mutant:
    label: str  # stays the same when lines move
    lines: range
    path: str
    position: int

    def tree(self, source):
        tree = ast.parse(source)
        _, _, node, changed = list(candidates(tree))[self.position]

        class Replace(ast.NodeTransformer):
            def visit(self, visited):
                return ast.copy_location(changed, node) if visited is node else self.generic_visit(visited)

        return ast.fix_missing_locations(Replace().visit(tree))


def mutants(path, source):
    lines = source.splitlines()
    for position, (owner, statement, node, changed) in enumerate(candidates(ast.parse(source))):
        before = lines[node.lineno - 1].encode()[: node.col_offset].decode().lstrip()[-24:]
        label = f"{path} {owner}: {ast.unparse(node)} -> {ast.unparse(changed)}, after `{before}`"
        yield Mutant(label, range(statement.lineno, node.end_lineno + 1), path, position)


def candidates(node, owner="", statement=None, running=False):
    """(function, statement, node, its replacement) for code inside functions, apart from error messages."""
    if isinstance(node, ast.Raise | ast.Assert | ast.JoinedStr) or called(node) == "isinstance":
        return
    if isinstance(node, ast.keyword) and node.arg in IDLE_OPTIONS:
        return
    statement = node if isinstance(node, ast.stmt) else statement
    if running:
        yield from ((owner, statement, node, changed) for changed in changes(node))
    if isinstance(node, ast.FunctionDef | ast.ClassDef):
        owner, children = f"{owner}.{node.name}".lstrip("."), node.body
        running = running or isinstance(node, ast.FunctionDef)
    elif isinstance(node, ast.AnnAssign):
        children = [node.value] if node.value else []
    else:
        children, running = ast.iter_child_nodes(node), running or isinstance(node, ast.Lambda)
    for child in children:
        yield from candidates(child, owner, statement, running)


def changes(node):
    changed = copy.copy(node)
    if isinstance(node, ast.BinOp | ast.BoolOp | ast.AugAssign) and type(node.op) in SWAPS:
        changed.op = SWAPS[type(node.op)]()
        yield changed
    elif isinstance(node, ast.Compare):
        changed.ops = [SWAPS[type(node.ops[0])](), *node.ops[1:]]
        yield changed
    elif isinstance(node, ast.UnaryOp) and not isinstance(node.operand, ast.Constant):
        yield node.operand
    elif isinstance(node, ast.Constant) and isinstance(node.value, int | float):
        yield ast.Constant(not node.value if isinstance(node.value, bool) else node.value + 1)
    elif called(node) in WRAPPERS:
        yield node.args[0]
    elif called(node) in METHODS and isinstance(node.func, ast.Attribute):
        yield node.func.value


def called(node):
    return getattr(node.func, "attr", getattr(node.func, "id", None)) if isinstance(node, ast.Call) else None
