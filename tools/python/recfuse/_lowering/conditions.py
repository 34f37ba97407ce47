"""Export's conditions on sizes, which are Python text, as TorchScript. The text is never run."""

import ast
from collections.abc import Mapping

from recfuse._lowering.source import ExportError, literal, remainder

_OPERATORS: dict[type, str] = {
    ast.Add: "+",
    ast.Sub: "-",
    ast.USub: "-",
    ast.Mult: "*",
    ast.Div: "/",
    ast.FloorDiv: "//",
    ast.Pow: "**",
    ast.Eq: "==",
    ast.NotEq: "!=",
    ast.Lt: "<",
    ast.LtE: "<=",
    ast.Gt: ">",
    ast.GtE: ">=",
    ast.And: "and",
    ast.Or: "or",
    ast.Not: "not",
}
_FUNCTIONS = {
    "abs": "abs",
    "float": "float",
    "int": "int",
    "max": "max",
    "min": "min",
    "math.ceil": "torch.ops.aten.ceil",
    "math.floor": "torch.ops.aten.floor",
    "math.trunc": "int",
    "torch.sym_float": "float",
    "torch.sym_max": "max",
    "torch.sym_min": "min",
}


def translated(text: str, known: Mapping[str, str]) -> str:
    """`known` has the variable for each symbol, and for each input such as "L['x']"."""

    def visit(node: ast.expr) -> str:
        match node:
            case ast.Name() | ast.Subscript() | ast.Attribute() if ast.unparse(node) in known:
                return known[ast.unparse(node)]
            case ast.Constant(int() | float() as value):
                return literal(value)
            case ast.Subscript(
                ast.Call(ast.Attribute(tensor, "size" | "stride" as measure), []), dimension
            ):
                return f"{visit(tensor)}.{measure}({visit(dimension)})"
            case ast.UnaryOp(operator, operand) if type(operator) in _OPERATORS:
                return f"({_OPERATORS[type(operator)]} {visit(operand)})"
            case ast.BinOp(a, ast.Mod(), b):
                return f"({remainder(visit(a), visit(b))})"
            case ast.Call(ast.Name("round"), [number], []):
                return f"int(torch.ops.aten.round(float({visit(number)})))"
            case ast.BinOp(a, operator, b) | ast.Compare(a, [operator], [b]) if (
                type(operator) in _OPERATORS
            ):
                return f"({visit(a)} {_OPERATORS[type(operator)]} {visit(b)})"
            case ast.BoolOp(operator, operands):
                return f"({f' {_OPERATORS[type(operator)]} '.join(map(visit, operands))})"
            case ast.IfExp(test, yes, no):
                return f"({visit(yes)} if {visit(test)} else {visit(no)})"
            case ast.Call(function, arguments, []) if ast.unparse(function) in _FUNCTIONS:
                return f"{_FUNCTIONS[ast.unparse(function)]}({', '.join(map(visit, arguments))})"
        raise ExportError(f"cannot lower {ast.unparse(node)} in the program's condition {text}")

    return visit(ast.parse(text, mode="eval").body)
