import json, urllib.request

def call(verb, **body):  # a refusal raises HTTPError: 402 or 429
    data = json.dumps({"namespace": "ai", "tenant": "acme", **body}).encode()
    return json.load(urllib.request.urlopen(f"http://127.0.0.1:8080/v1/{verb}", data))

held = call("reserve", amounts={"tokens": 4000}, wait="5s", lease="2m")
try:
    used = 1234  # call the model here
except Exception:
    call("cancel", id=held["id"])
    raise
call("commit", id=held["id"], amounts={"tokens": used})
