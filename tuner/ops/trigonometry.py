"""Trigonometric and hyperbolic functions."""

from typing import Any

from tuner.ops.eager import elementwise


def sin(x: Any) -> Any:
    """The sine of an angle in radians, of any size.

    >>> sin([0.0, 1e22]).round(4).tolist()
    [0.0, -0.8522]
    """
    return elementwise("sin", x)


def cos(x: Any) -> Any:
    """The cosine of an angle in radians, of any size.

    >>> cos([0.0, 1.0]).round(4).tolist()
    [1.0, 0.5403]
    """
    return elementwise("cos", x)


def tanh(x: Any) -> Any:
    """The hyperbolic tangent.

    >>> tanh([0.0, 1.0]).round(4).tolist()
    [0.0, 0.7616]
    """
    return elementwise("tanh", x)


def tan(x: Any) -> Any:
    """The tangent, of radians. It is accurate for arguments of any size.

    >>> tan([0.0, 1.0]).round(4).tolist()
    [0.0, 1.5574]
    """
    return elementwise("tan", x)


def arcsin(x: Any) -> Any:
    """The inverse sine, from -pi / 2 to pi / 2.

    >>> arcsin([0.0, 1.0]).round(4).tolist()
    [0.0, 1.5708]
    """
    return elementwise("arcsin", x)


def arccos(x: Any) -> Any:
    """The inverse cosine, from 0 to pi.

    >>> arccos([1.0, -1.0]).round(4).tolist()
    [0.0, 3.1416]
    """
    return elementwise("arccos", x)


def arctan(x: Any) -> Any:
    """The inverse tangent, from -pi / 2 to pi / 2.

    >>> arctan([0.0, 1.0]).round(4).tolist()
    [0.0, 0.7854]
    """
    return elementwise("arctan", x)


def sinh(x: Any) -> Any:
    """The hyperbolic sine.

    >>> sinh([0.0, 1.0]).round(4).tolist()
    [0.0, 1.1752]
    """
    return elementwise("sinh", x)


def cosh(x: Any) -> Any:
    """The hyperbolic cosine.

    >>> cosh([0.0, 1.0]).round(4).tolist()
    [1.0, 1.5431]
    """
    return elementwise("cosh", x)


def arcsinh(x: Any) -> Any:
    """The inverse hyperbolic sine.

    >>> arcsinh([0.0, 1.0]).round(4).tolist()
    [0.0, 0.8814]
    """
    return elementwise("arcsinh", x)


def arccosh(x: Any) -> Any:
    """The inverse hyperbolic cosine.

    >>> arccosh([1.0, 2.0]).round(4).tolist()
    [0.0, 1.317]
    """
    return elementwise("arccosh", x)


def arctanh(x: Any) -> Any:
    """The inverse hyperbolic tangent.

    >>> arctanh([0.0, 0.5]).round(4).tolist()
    [0.0, 0.5493]
    """
    return elementwise("arctanh", x)


def arctan2(y: Any, x: Any) -> Any:
    """The angle of the point (x, y), from -pi to pi, with C's rules for zeros and infinities.

    >>> arctan2([1.0, -1.0], [-1.0, 0.0]).round(4).tolist()
    [2.3562, -1.5708]
    """
    return elementwise("arctan2", y, x)
