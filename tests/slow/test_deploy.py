"""deploy/ agrees with the server, and passes its tools' own validators. A validator that is not on PATH is skipped."""

import os
import re
import shlex
import shutil
import signal
import socket
import subprocess
import sys
from pathlib import Path

import pytest
import yaml
from prometheus_client.parser import text_string_to_metric_families

from app.master import EXIT_MARGIN_SECONDS
from app.settings import ALL_FIELDS, ServerSettings
from tests.support.harness import LASTWORD, ROOT, clean_environment, serving, wait_until
from tests.support.scripts import COUNT, chat
from workers.pool.handle import _DEADLINE_GRACE_SECONDS

DEPLOY = ROOT / "deploy"
DEFAULTS = ServerSettings()
UNIT, DOCKERFILE, SITE = (
    (DEPLOY / name).read_text() for name in ("lastword.service", "Dockerfile", "nginx/lastword.conf")
)
COMPOSE = yaml.safe_load((DEPLOY / "compose.yaml").read_text())
OBJECTS = {item["kind"]: item["spec"] for item in yaml.safe_load_all((DEPLOY / "kubernetes/lastword.yaml").read_text())}
POD = OBJECTS["Deployment"]["template"]["spec"]
(CONTAINER,) = POD["containers"]
RULES = yaml.safe_load((DEPLOY / "prometheus/alerts.yml").read_text())["groups"][0]["rules"]
(ADAPTER_RULE,) = yaml.safe_load((DEPLOY / "prometheus/adapter-values.yaml").read_text())["rules"]["custom"]


def number_after(name, text):
    (number,) = re.findall(rf"^ *{name}[ =](\d+)", text, re.MULTILINE)
    return int(number)


def run(program, *arguments, env=None):
    """The exit status and all the output."""
    path = shutil.which(program) or pytest.skip(f"{program} is not on PATH")
    result = subprocess.run([path, *arguments], cwd=DEPLOY, env=clean_environment(env), text=True, capture_output=True)
    return result.returncode, result.stdout + result.stderr


def filled_in(folder, model):
    """The example settings and keys, filled in, with `model` for each model. The secrets are key-0, key-1 and so on."""
    secrets = iter(range(100))
    keys = re.sub('key = ""', lambda _: f'key = "key-{next(secrets)}"', (DEPLOY / "keys.toml").read_text())
    (folder / "keys.toml").write_text(keys)
    config = re.sub('(?m)^model = ".*"', f'model = "{model}"', (DEPLOY / "lastword.toml").read_text())
    (folder / "lastword.toml").write_text(config)
    return folder / "lastword.toml"


def test_nginx_outlasts_every_request_and_has_the_same_body_limit():
    longest = DEFAULTS.request_timeout + _DEADLINE_GRACE_SECONDS + DEFAULTS.keepalive_interval
    assert number_after("proxy_read_timeout", SITE) > longest
    assert number_after("client_max_body_size", SITE) == DEFAULTS.max_body_mb
    assert f"limit of {DEFAULTS.max_body_mb} MB" in SITE


def test_nothing_kills_the_server_before_its_drain_has_ended():
    pause = int(CONTAINER["lifecycle"]["preStop"]["exec"]["command"][1])
    allowed = [number_after("TimeoutStopSec", UNIT), POD["terminationGracePeriodSeconds"] - pause]
    allowed += [int(service["stop_grace_period"].removesuffix("s")) for service in COMPOSE["services"].values()]
    assert min(allowed) > DEFAULTS.drain_timeout + 2 * EXIT_MARGIN_SECONDS  # for HTTP workers, then for model workers
    assert "\nKillMode=mixed\n" in UNIT


def test_every_variable_is_a_setting_and_every_port_is_the_default():
    texts = [file.read_text() for file in DEPLOY.rglob("*") if file.is_file() and file.suffix != ".pyc"]
    text = re.sub("#.*", "", "\n".join(texts))
    assert {name.lower() for name in re.findall(r"LASTWORD_([A-Z_]+)", text)} <= ALL_FIELDS.keys()
    assert POD["enableServiceLinks"] is False
    assert set(re.findall(r"(?:\.1:|\.com:|[Pp]ort(?::| =) |EXPOSE )(\d+)", text)) == {str(DEFAULTS.port)}


def test_the_examples_are_refused_until_their_keys_are_filled_in(tmp_path, puppet_path):
    status, output = run(LASTWORD, "doctor", "--config", "lastword.toml")
    assert (status, "must be printable ASCII, and not empty" in output) == (1, True)
    status, output = run(LASTWORD, "doctor", "--config", filled_in(tmp_path, puppet_path))
    assert (status, "with keys" in output, re.findall(r"(\w+)#0", output)) == (0, True, ["chat", "embed"])


def test_the_image_does_not_serve_without_a_key():
    variables = dict(re.findall(r"(LASTWORD_\w+)=(\S+)", DOCKERFILE))
    status, output = run(LASTWORD, "doctor", env=variables)
    assert (status, "without a key would let anyone" in output) == (1, True)


def test_the_units_command_tells_systemd_when_it_is_ready_and_reloads_keys(tmp_path, puppet_path):
    filled_in(tmp_path, puppet_path)
    line = re.search("^ExecStart=(.*)", UNIT, re.MULTILINE)[1].replace("/etc/lastword", str(tmp_path))
    command = [LASTWORD, *shlex.split(line)[1:], puppet_path, "--threads", "1"]
    with socket.socket(socket.AF_UNIX, socket.SOCK_DGRAM) as systemd:
        systemd.bind(str(tmp_path / "notify"))
        systemd.settimeout(30)
        with serving(command=command, env={"NOTIFY_SOCKET": str(tmp_path / "notify")}, key="key-0") as server:
            assert systemd.recv(1000).startswith(b"READY=1")
            assert server.ask(chat("cueplain")).content == COUNT
            assert [server.get(path, key="key-2").status_code for path in ("/metrics", "/status")] == [200, 403]
            keys = tmp_path / "keys.toml"
            keys.write_text(keys.read_text().replace("key-0", "rotated"))
            server.process.send_signal(signal.SIGHUP)
            wait_until(lambda: server.get("/status", key="rotated").ok)
            server.process.terminate()
            assert server.process.wait(60) == 0


def test_gunicorn_serves_with_the_shipped_config_and_the_probes_need_no_key(puppet_path):
    command = [Path(sys.executable).with_name("gunicorn"), "-c", "deploy/gunicorn.conf.py", "wsgi:app"]
    variables = {"LASTWORD_MODEL": str(puppet_path), "LASTWORD_THREADS": "1", "LASTWORD_API_KEY": "secret"}
    with serving(command=command, env=variables) as server:
        assert server.ask(chat("cueplain"), key="secret").content == COUNT
        probes = [CONTAINER[f"{kind}Probe"]["httpGet"]["path"] for kind in ("startup", "readiness", "liveness")]
        assert [server.get(path).status_code for path in (*probes, "/v1/models")] == [200, 200, 200, 401]


def test_every_metric_and_label_that_the_rules_name_exists(puppet):
    puppet.ask(chat("cuethink", max_tokens=5))  # all reasoning, as a series only appears once it has counted
    queries = " ".join([*(rule["expr"] for rule in RULES), ADAPTER_RULE["seriesQuery"]])
    named = set(re.findall(r"(?:vllm:|lastword_)\w+", queries))
    labels = set(re.findall(r"\w+", " ".join(re.findall(r"(?<=by \()[^)]+|(?<={)\w+(?==)", queries))))
    assert len(named) > 8

    def missing():
        families = text_string_to_metric_families(puppet.get("/metrics").text)
        samples = [sample for family in families for sample in family.samples if sample.name in named]
        found = {name for sample in samples for name in (sample.name, *sample.labels)}
        return (named | labels) - found - {"instance", "job"}  # Prometheus adds these two

    wait_until(lambda: "lastword_key_requests_total" not in missing())  # counted after the reply has gone out
    assert missing() == set()
    assert OBJECTS["HorizontalPodAutoscaler"]["metrics"][0]["pods"]["metric"]["name"] == ADAPTER_RULE["name"]["as"]


# For each series, its values minute by minute on a healthy host and on a sick one.
SERIES = {
    'up{job="lastword"}': ("1x30", "0x30"),
    "lastword_worker_up{}": ("1x30", "0x30"),
    "lastword_worker_restarts_total{}": ("0x20 1x10", "0+1x30"),
    'lastword_key_requests_total{status="200"}': ("0+1000x30", "0+100x30"),
    'lastword_key_requests_total{status="500"}': ("0+1x30", "0+5x30"),
    'lastword_key_requests_total{status="503"}': ("0+10x30", "0+10x30"),
    "vllm:num_requests_waiting{}": ("0x25 50x5", "20x30"),
    'vllm:time_to_first_token_seconds_bucket{le="10"}': ("0+99x30", "0+50x30"),
    'vllm:time_to_first_token_seconds_bucket{le="20"}': ("0+100x30", "0+100x30"),
    'vllm:time_to_first_token_seconds_bucket{le="+Inf"}': ("0+100x30", "0+100x30"),
    "vllm:num_preemptions_total{}": ("0+60x30", "0+60x30"),
    "vllm:kv_cache_usage_perc{}": ("0.3x30", "0.95x30"),
    "lastword_reasoning_only_replies_total{}": ("0+1x30", "0+20x30"),
    "lastword_endings_total{}": ("0+100x30", "0+100x30"),
}


def test_every_alert_fires_for_a_sick_host_and_none_for_a_healthy_one(tmp_path):
    def case(is_sick):
        inputs = [
            {"series": series.replace("{", '{instance="a",model_name="chat",'), "values": values[is_sick]}
            for series, values in SERIES.items()
        ]
        firing = [{"labels": f'{{alertname="{rule["alert"]}"}}', "value": 1} for rule in RULES if is_sick]
        check = {"expr": 'count by (alertname) (ALERTS{alertstate="firing"})', "eval_time": "30m"}
        return {"interval": "1m", "input_series": inputs, "promql_expr_test": [check | {"exp_samples": firing}]}

    plan = {"rule_files": [str(DEPLOY / "prometheus/alerts.yml")], "tests": [case(False), case(True)]}
    (tmp_path / "plan.yml").write_text(yaml.safe_dump(plan))
    status, output = run("promtool", "test", "rules", tmp_path / "plan.yml")
    assert status == 0, output


@pytest.mark.parametrize(
    "command",
    [
        "promtool check rules prometheus/alerts.yml",
        "promtool check config --syntax-only prometheus/prometheus.yml",
        "hadolint Dockerfile",
        "kubernetes-validate --strict kubernetes/lastword.yaml",
        "docker-compose --profile cuda config",
    ],
)
def test_a_validator_accepts(command):
    status, output = run(*command.split(), env={"LASTWORD_API_KEY": "secret"})
    assert status == 0, output


def test_compose_needs_a_key():
    status, output = run("docker-compose", "config")
    assert (status != 0, "LASTWORD_API_KEY is missing" in output) == (True, True)


def test_systemd_accepts_the_unit(tmp_path):
    unit = tmp_path / "lastword.service"
    unit.write_text(UNIT.replace("/opt/lastword/bin", os.path.dirname(LASTWORD)))
    assert run("systemd-analyze", "verify", unit) == (0, "")  # a mistyped setting is only a warning
