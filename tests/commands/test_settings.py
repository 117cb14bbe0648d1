"""Resolution of settings, and the sources that `--print_config` reports."""

import dataclasses
import re
from pathlib import Path

import pytest
import yaml
from run_helpers import run_command

import lzapp
from lzapp.configs import resolution
from lzapp.configs.data_settings import DataSettings
from lzapp.configs.model_settings import ModelSettings, SearchSettings
from lzapp.configs.nested import iterate_leaves, read_yaml
from lzapp.run_config import find_presets

FORMAT_1_RUN = Path(__file__).with_name("format_1") / "MuZero"


@pytest.fixture
def rewrite_rules(monkeypatch):
    """Return a function that replaces text in the derived.yaml that lzapp reads."""
    text = find_presets()["cartpole"].with_name("derived.yaml").read_text()

    def rewrite(old, new):
        assert old in text
        Path("derived.yaml").write_text(text.replace(old, new))
        monkeypatch.setattr(resolution, "files", lambda _: Path.cwd())
        resolution.load_rules.cache_clear()

    yield rewrite
    resolution.load_rules.cache_clear()


def print_config(options, capsys):
    with pytest.raises(SystemExit, match=r"^0$"):
        run_command(f"fit {options} --print_config")
    return capsys.readouterr().out


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("when: [atari]", "when: [attari]", "trait 'attari'. Did you mean 'atari'"),
        ("{frame_stack: 4}", "{frame_stak: 4}", "'frame_stak'. Did you mean 'frame_stack'"),
        ("{discount: 0.98805}", "{discont: 0.9}", "model.search the unknown key 'discont'"),
        ("search: {discount: 0.98805}", "serch: {}", "'serch'"),
        ("data: {frame_stack: 4}", "dta: {}", "'dta'"),
    ],
)
def test_misspelt_rule_is_an_error_even_if_it_does_not_apply(old, new, message, rewrite_rules):
    rewrite_rules(old, new)
    with pytest.raises(SystemExit, match=message):
        run_command("fit --config cartpole --print_config")


@pytest.mark.parametrize("preset", ["atari", "atari_v1", "dmc_v2", "dmc_pixels"])
def test_paper_presets_override_every_derived_setting(preset):
    preset_values = dict(iterate_leaves(read_yaml(find_presets()[preset])))
    traits = set(resolution.TRAITS) - {
        "game",
        "opponent",
        "memory",
        "StochasticMuZero",
        "boolean_images",
    }
    if preset != "dmc_v2":  # the others have images, which exclude this trait
        traits.remove("multi_dim_actions")
    if not preset_values.get("data.sketch", "atari" in preset):
        traits.remove("sketch")
    assert (
        not resolution.get_deciding_rules(traits - {*resolution.WARM_START_TRAITS}).keys()
        - preset_values.keys()
    )


def test_stored_run_ignores_new_rules(rewrite_rules, capsys):
    rule = "- when: [learned_model]\n  model: {search: {trust: 0.5, val_min_range: 0.5}}\n"
    rewrite_rules("- when: [MuZero]\n", f"{rule}- when: [MuZero]\n")
    for options, expected in {
        "--data.env CartPole-v1": (0.5, 0.5),
        f"--config {FORMAT_1_RUN}/config.yaml": (1, None),
        f"--ckpt_path {FORMAT_1_RUN}/last.ckpt": (1, None),
    }.items():
        search = yaml.safe_load(print_config(options, capsys))["model"]["search"]
        assert (search["trust"], search["val_min_range"]) == expected


@pytest.mark.parametrize("options", ["--config mine.yaml", "--model.search.shallow true"])
def test_replaced_setting_error_names_its_successor(options):
    Path("mine.yaml").write_text("model: {search: {shallow: true}}")
    with pytest.raises(SystemExit, match=r"^.*shallow.* model.search.trust has replaced it.$"):
        run_command(f"fit --data.env CartPole-v1 {options}")


def test_print_config_reports_the_source_of_each_value(capsys):
    Path("mine.yaml").write_text("data: {env_steps: 5000, envs: 2}")
    text = print_config("--config pendulum --config mine.yaml --data.envs 3", capsys)
    sources = dict(re.findall(r"(?m)^ *(\w+): [^#\n]*# (.*)$", text))
    assert (sources["env"], sources["env_steps"], sources["envs"]) == (
        "pendulum",
        "mine.yaml",
        "typed",
    )
    assert sources["entropy"] == "derived.yaml, when continuous" and "c_init" not in sources
    assert re.search(
        "width: 4 +# the checkpoint", print_config(f"--ckpt_path {FORMAT_1_RUN}/last.ckpt", capsys)
    )


def test_print_config_excludes_environment_output(capsys):
    Path("chatty.py").write_text("from toys import Counter\nprint('Welcome')")
    config = yaml.safe_load(print_config("--data.env chatty:Counter", capsys))
    assert config["data"]["env"] == "chatty:Counter"


def test_config_template_leaves_derived_settings_unset(capsys):
    Path("form.yaml").write_text(print_config("", capsys).replace("env: null", "env: tictactoe"))
    filled, direct = (
        print_config(x, capsys) for x in ("--config form.yaml", "--data.env tictactoe")
    )
    assert yaml.safe_load(filled) == yaml.safe_load(direct)


def test_resolve_is_idempotent():
    members = {"a": None, "b": {"algorithm": "MuZero", "search": {"simulations": 3}}}
    settings = ModelSettings.resolve({"members": members}, {"game", "two_players"})
    team = settings.get_member_settings()
    assert (team["a"].targets.unroll, team["b"].targets.unroll) == (0, 3)
    assert ModelSettings.resolve(settings, {"pixels"}) == settings
    assert DataSettings.resolve({"envs": None}, {"game"}).envs == 256


@pytest.mark.parametrize("rule", [lzapp.Puct, lzapp.Gumbel])
def test_search_rule_and_settings_reject_the_same_values(rule):
    for name in {entry.name for entry in dataclasses.fields(rule)} - {"proven_win"}:
        for kind in (rule, SearchSettings):
            with pytest.raises(lzapp.LzappError, match=f"{name} must be"):
                kind(**{name: -1})


@pytest.mark.parametrize(("envs", "expected"), [(8, ("fitted", 0)), (None, ("gradient", 20))])
def test_stored_config_keeps_its_losses_and_template_derives_them(envs, expected, capsys):
    config = yaml.safe_load((FORMAT_1_RUN / "config.yaml").read_text())
    config["data"] |= {"env": "toys:TargetAction", "envs": envs, "max_episode_steps": 1000}
    config["model"] |= {"algorithm": "EfficientZero"}
    config["model"]["loss"] |= {"continuous_policy": None}
    Path("old.yaml").write_text(yaml.safe_dump(config))
    loss = yaml.safe_load(print_config("--config old.yaml", capsys))["model"]["loss"]
    assert (loss["continuous_policy"], loss["observation"]) == expected
