"""From a record to a request with tools, in BFCL's layout or in OpenAI's."""

import json
import re
from typing import Any

from permsnr_jax.tasks.calls import offered_name, safe_name
from permsnr_jax.tasks.cells import Fault, Skip, plain, text_of, unpacked
from permsnr_jax.tasks.items import Items, Messages
from permsnr_jax.tasks.problem import Problem, paragraphs
from permsnr_jax.tasks.text_answers import comparable

# BFCL writes the types of Python, Java and JavaScript, and servers take only JSON Schema's.
_SCHEMA_TYPES = {
    **dict.fromkeys(("dict", "hashmap", "hashtable", "object"), "object"),
    **dict.fromkeys(("tuple", "list", "arraylist", "array"), "array"),
    **dict.fromkeys(("float", "double"), "number"),
    **dict.fromkeys(("any", "char", "str", "string"), "string"),
    **dict.fromkeys(("int", "long"), "integer"),
    **dict.fromkeys(("bool", "boolean"), "boolean"),
}


def tool_problem(fields: dict[str, Any], others: dict[str, Any]) -> Problem:
    listed = unpacked(plain(fields["tools"]), "tools")
    functions = list(map(_function, listed if isinstance(listed, list) else [listed]))
    names = tuple(function["name"] for function in functions)
    if len({comparable(safe_name(name)) for name in names}) < len(names):
        raise Skip("with two tools whose names differ in case or in a dot at most")
    messages, reply = _conversation(fields)
    system = text_of(fields.get("system", ""), "system")
    if messages[0]["role"] == "system" and not system:
        system = messages.pop(0)["content"]
    key = fields.get("answer", fields.get("answer_text", others.get("ground_truth", reply)))
    tools = ({"type": "function", "function": function} for function in functions)
    return Problem(
        system=system,
        before=paragraphs(*(f"{turn['role']}: {turn['content']}" for turn in messages[:-1])),
        lines=tuple(text_of(json.dumps(tool, ensure_ascii=False), "tools") for tool in tools),
        after=messages[-1]["content"],
        answer=_key(key, names),
        choices=names,
        items=Items.TOOLS,
        conversation=json.dumps(messages),
        accepted_arguments=_accepted_arguments(key, names),
    )


def _function(tool: Any) -> dict[str, Any]:
    function = tool.get("function", tool) if isinstance(tool, dict) else None
    if not (isinstance(function, dict) and isinstance(function.get("name"), str)):
        raise Fault('<tools> holds a tool without a name; write each as {"name": ..., ...}')
    kept = {key: value for key, value in function.items() if key != "type" and value is not None}
    for key in ("input_schema", "inputSchema", "parameters"):  # Anthropic's and MCP's names
        if key in kept:
            parameters = kept.pop(key) if key != "parameters" else kept[key]
            kept["parameters"] = _schema(_as_object(unpacked(parameters, "tools")))
    return kept


def lacks_properties(parameters: Any) -> bool:
    """Whether they stand by their names alone, as in xLAM. A template would not show those."""
    if isinstance(parameters, list):
        return all(isinstance(one, dict) and "name" in one for one in parameters)
    if not isinstance(parameters, dict) or "properties" in parameters:
        return False
    return bool(parameters) and all(isinstance(one, dict | None) for one in parameters.values())


def _as_object(parameters: Any) -> Any:
    if not lacks_properties(parameters):
        return parameters
    if isinstance(parameters, list):
        parameters = {str(one["name"]): _without(one, "name") for one in parameters}
    properties = {}
    required = []
    for name, one in parameters.items():
        if one is None:
            continue
        properties[name] = (
            _without(one, "required") if isinstance(one.get("required"), bool) else dict(one)
        )
        if isinstance(kind := one.get("type"), str):  # such as "List[int], optional"
            properties[name]["type"] = re.split(r"[\[,]", kind)[0].strip()
        required += [name] if one.get("required") is True else []
    return {"type": "object", "properties": properties} | (
        {"required": required} if required else {}
    )


def _without(mapping: dict[str, Any], key: str) -> dict[str, Any]:
    return {name: value for name, value in mapping.items() if name != key}


def _schema(schema: Any) -> Any:
    """With JSON Schema's types, and without the nulls that Parquet adds for absent properties."""
    if not isinstance(schema, dict):
        return schema
    found = {
        key: value if key in ("default", "enum", "const") else _schema(value)
        for key, value in schema.items()
        if value is not None or key == "default"
    }
    if isinstance(kind := found.get("type"), str):
        found["type"] = _SCHEMA_TYPES.get(kind.lower(), kind)
    return found


def _conversation(fields: dict[str, Any]) -> tuple[Messages, Any]:
    """What the model is shown, and the calls of a reply that the record holds too."""
    given = fields.get("messages")
    if isinstance(given, str) and given.lstrip("[ \n").startswith("{"):
        given = unpacked(given, "messages")
    if not isinstance(given := plain(given), list):
        parts = fields.get("before", ""), given or "", fields.get("after", "")
        given = [{"role": "user", "content": paragraphs(*(text_of(p, "messages") for p in parts))}]
    if given and isinstance(given[0], list):  # BFCL has a list for each turn
        if len(given) > 1:
            raise Skip("with several turns to answer")
        given = given[0]
    messages = list(map(_message, given))
    asked = [index for index, m in enumerate(messages) if m["role"] == "user" and m["content"]]
    if not asked:
        raise Fault("<messages> has no words of the user; add them, or name their column")
    if messages[-1]["role"] != "assistant":
        return messages, None
    roles = [message["role"] for message in messages]
    reply = roles.index("assistant", asked[-1])
    return messages[:reply], messages[reply].get("tool_calls")


def _message(given: Any) -> dict[str, Any]:
    roles = ("system", "developer", "user", "assistant", "tool")
    if not (isinstance(given, dict) and given.get("role") in roles):
        raise Fault('<messages> holds something else than {"role": "user", "content": "..."}')
    content = given.get("content") or ""
    if isinstance(content, list):
        if not all(isinstance(part, dict) and part.get("text") is not None for part in content):
            raise Skip("with a message that is not all text")
        content = "\n".join(text_of(part["text"], "messages") for part in content)
    kept = {key: given[key] for key in ("name", "tool_calls", "tool_call_id") if given.get(key)}
    role = "system" if given["role"] == "developer" else given["role"]
    return {"role": role, "content": text_of(content, "messages"), **kept}


def _key(given: Any, offered: tuple[str, ...]) -> str | None:
    """From a name, from calls in OpenAI's form, or from BFCL's names with their arguments."""
    given = unpacked(plain(given), "answer")
    names = set[str]()
    for call in filter(None, given if isinstance(given, list) else [given]):
        if isinstance(call, dict):
            function = call["function"] if isinstance(call.get("function"), dict) else call
            names |= {function["name"]} if isinstance(function.get("name"), str) else {*function}
        else:
            names.add(text_of(call, "answer").partition("(")[0])
    if len(names) > 1:
        raise Skip("with several right tools")
    if names and not offered_name(name := min(names), offered):
        raise Fault(f"its key is {name!r}, and <tools> has none of that name; correct one of them")
    return offered_name(min(names), offered) if names else None


def _accepted_arguments(given: Any, offered: tuple[str, ...]) -> str:
    """As JSON, where the key is BFCL's: for each call, the values that each parameter may take."""
    given = unpacked(plain(given), "answer")
    found = []
    for call in given if isinstance(given, list) else [given]:
        for name, accepted in call.items() if isinstance(call, dict) else ():
            if offered_name(name, offered) and isinstance(accepted, dict):
                found.append(
                    {key: values for key, values in accepted.items() if values is not None}
                )
    lists_values = all(
        isinstance(values, list) for accepted in found for values in accepted.values()
    )
    return json.dumps(found) if found and lists_values else ""
