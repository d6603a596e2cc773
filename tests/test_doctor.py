import json

from stub import Answer, make_error, make_reply, make_tool_reply

from agentlab.cli import main


def make_responder(limit=10**6, tools=True, schemas=True):
    def respond(request):
        if "input" in request:
            return make_error(404, "Not found")
        size = len(json.dumps([request["messages"], tools and request.get("tools")])) // 4
        usage = {"prompt_tokens": min(size, limit), "completion_tokens": 5}
        if tools and "tools" in request:
            return make_tool_reply("look_up_parcel", {"number": "AB123"}, usage=usage)
        is_structured = schemas and "response_format" in request
        return make_reply({"value": "marzipan"} if is_structured else "Hello.", usage=usage)

    return respond


def run_doctor(stub, capsys):
    code = main(["doctor", "--model", "m", "--base-url", stub.url])
    lines = capsys.readouterr().out.splitlines()[1:]
    return code, {line[7:21].strip(): (line[:6].strip(), line[22:]) for line in lines}


def test_conforming_server_passes(stub, capsys):
    stub.script(make_responder())
    code, findings = run_doctor(stub, capsys)
    assert code == 0
    assert [name for name, (state, _) in findings.items() if state != "ok"] == [
        "Logprobs",
        "Responses API",
    ]


def test_silently_ignored_features_are_reported(stub, capsys):
    for limit in (4096, 2050):
        stub.script(make_responder(limit=limit, tools=False, schemas=False))
        code, findings = run_doctor(stub, capsys)
        assert code == 1 and f"{limit:,} were read" in findings["Context"][1]
        assert findings["Tools"][1].startswith("silently dropped")
        assert findings["JSON schemas"][1].startswith("silently ignored")


def test_invalid_key_model_or_url_exits_with_an_error(stub, capsys):
    stub.script(make_error(401))
    assert main(["doctor", "--model", "m", "--base-url", stub.url]) == 1
    assert "refused access" in capsys.readouterr().err
    stub.script(Answer({"error": "no model m"}, 404))
    assert main(["doctor", "--model", "m", "--base-url", stub.url]) == 1
    assert "Check the model name" in capsys.readouterr().err
    stub.script(Answer(b"404 page not found", 404))
    assert main(["doctor", "--model", "m", "--base-url", stub.url.removesuffix("/v1")]) == 1
    assert f'Try base_url="{stub.url}"' in capsys.readouterr().err
