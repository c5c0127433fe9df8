"""What a class can be given, for making one from a params file or a message."""

import inspect


def constructor_arguments(kind: type) -> dict[str, inspect.Parameter]:
    """The named arguments of the class, and of its base if it passes keywords on."""
    found: dict[str, inspect.Parameter] = {}
    for owner in kind.__mro__[:-1]:
        parameters = inspect.signature(owner).parameters
        for name, parameter in parameters.items():
            if parameter.kind not in (parameter.VAR_POSITIONAL, parameter.VAR_KEYWORD):
                found.setdefault(name, parameter)
        if all(parameter.kind is not parameter.VAR_KEYWORD for parameter in parameters.values()):
            break
    return found
