"""Every message that recommends an option or a command is followed, and leads to a right result."""

import re
import shlex
import shutil

import pytest

from fsdpconv.cli import commands
from fsdpconv.cli.main import run
from tests.advice import on_files, on_lora, on_models  # noqa: F401 - they register their scenarios
from tests.advice.collection import messages
from tests.advice.scenario import SCENARIOS
from tests.support.common import ROOT

pytestmark = pytest.mark.filterwarnings("ignore")
FOLLOWED_IN = {
    "If you trust that code": "test_a_config_cannot_bring_code_in_unasked",
    "Nothing here says which wrote it": "test_two_orders_under_one_name_need_evidence_or_the_option",
    "Check --model, or correct it with --set-config": "test_megatrons_router_window_and_scaling",
    "If the others were frozen": "test_an_encoder_alone_is_taken_for_one_with_a_note_that_can_be_answered",
    """--set-config 'architectures=""": "test_two_classes_with_the_same_tensors_need_a_choice_whatever_the_path_says",
    "If only the names differ": "test_a_head_under_another_name_is_not_left_unused",
    "Name the trained one with --tokenizer": "test_a_grown_vocabulary_is_refused_and_the_advice_brings_the_tokens",
    "holds several adapters": "test_the_advice_on_several_adapters_works_whatever_they_are_named",
    "Name the component that was trained": "test_a_whole_pipeline_is_no_out_and_several_components_need_a_choice",
    "Pass --overwrite to replace them": "test_the_objects_are_the_files_of_a_local_result",
    "then run again with --resume": "test_a_read_that_the_network_broke_is_resumed",
    "SentenceTransformer.save() writes": "test_a_module_that_the_base_does_not_describe_is_refused",
    "If it was frozen and not saved": "test_a_module_that_the_checkpoint_lacks_is_taken_from_the_base_only_on_request",
    "and push the result": "test_a_folder_is_pushed_as_it_is_only_if_it_loads",
    "--strict refuses a warning": "test_strict_refuses_a_warning_in_every_command_unless_it_is_allowed",
    **dict.fromkeys(
        (
            "To go on in spite of it",
            "name a whole tokenizer with --tokenizer",
            "Correct the field with --set-config",
            "Give --model the quantized release",
            "leave them out with --exclude",
        ),
        "test_the_remedy_gives_the_right_model_and_allow_gives_a_warning",
    ),
    "If the base or the config is another run's": "test_a_config_that_gives_tensors_no_place",
    "Pass the adapter_config.json of this run": "test_a_config_that_gives_tensors_no_place",
    "Check --model, or use --lora merge": "test_an_adapter_of_a_model_that_differs_from_the_base_needs_a_merge",
    "whose folders are not supported": "test_a_router_is_refused_and_its_state_dict_loads",
    "load_lora_weights takes LoRA alone": "test_an_adapter_with_whole_modules_opens_in_peft_or_merges",
    "the checkpoint lists other modules": "test_a_model_with_other_modules_converts_with_a_layout",
    "Name the .jinja file": "test_the_option_gives_every_reader_the_template",
    "or name the trained tokenizer with --tokenizer": "test_arguments_that_are_cut_short_are_refused",
    "has the trained vocabulary, name it": "test_a_template_that_was_cloned_from_a_model_needs_its_end_token_too",
    "Name the trained one with --chat-template": "test_a_trained_template_that_is_not_at_hand_is_refused",
    "with --chat-template and --eos-token": "test_a_trl_run_that_saved_nothing_needs_a_base_that_is_fit_for_chat",
    "ends its turns with --eos-token": "test_a_template_that_never_stops_is_refused_whatever_the_tokenizer",
    "--eos-token needs a tokenizer": "test_the_option_needs_a_tokenizer",
    "Give its text as the vocabulary spells it": "test_the_option_replaces_the_end_tokens",
    "--fill-missing puts it back": "test_the_text_side_goes_back_into_the_whole_model",
    "does not say which layers it is for": "test_set_config_needs_a_kind_of_layer_where_4_has_no_field_for_each",
    "cannot be put into PEFT's terms": "test_bridges_adapter_on_experts_that_were_cut_is_no_product",
    "on the experts' first layers alone": "test_an_adapter_on_the_experts_first_layers_alone_must_be_merged",
    "The rows of {} contradict": "test_an_adapter_under_another_models_config",
    "you can also pass --trainer nanotron": "test_nanotron_without_its_settings_needs_the_users_word",
    "whether AutoTP has cut it": "test_a_tensor_under_autotp_that_the_model_lacks_can_be_left_out",
    **dict.fromkeys(
        ("The slices of {} are", "The pipeline's files", "is of a DeepSpeed pipeline", "slices of DeepSpeed's AutoTP"),
        "test_slices_and_pipelines_need_the_right_model",
    ),
    "Add --dequantize": "test_average_takes_the_values",
    "--quantize quantizes the result again": "test_a_merge_into_a_quantized_base_is_plain_or_quantized_as_the_base",
    "Leave out --quantize to keep": "test_an_update_that_rounding_loses_is_warned_of",
    " Add --lora merge.": "test_an_adapter_is_quantized_only_as_a_merge",
    "their last blocks are short": "test_short_blocks_are_written_with_a_warning",
    "Use --quantize fp8": "test_each_method_is_for_its_own_models",
    "pass --no-optimizer": "test_what_is_unsettled_is_refused_and_the_weights_can_be_had_alone",
    "fits only the tensors that --lora keep": "test_an_adapters_moments_go_only_with_the_adapter",
    "This is an adapter alone": "test_an_adapter_alone_must_be_merged",
    **dict.fromkeys(
        ("names follow from the model's config.json", "leave that out with --exclude"),
        "test_a_trainer_needs_a_config_a_family_that_it_has_and_a_place_for_each_tensor",
    ),
    "Give the folder to Megatron": "test_megatron_gives_the_published_logits",
    "Raise --max-shard-size": "test_limits_that_another_shard_size_meets",
    "Lower --max-shard-size": "test_limits_that_another_shard_size_meets",
}
# These name an option only to say what it has done, or cannot do.
NO_ADVICE = (
    "weights of --model",
    "--model {} has no weights",
    "--lora keep leaves the trainer's names",
    "even with --overwrite",
)


@pytest.mark.parametrize("scenario", SCENARIOS, ids=lambda scenario: scenario.phrases[0])
def test_the_advice_works(scenario, cli, capsys, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", "modules")
    judges = scenario.prepare()
    words = shlex.split(scenario.command)
    capsys.readouterr()
    run(words)
    lines = "".join(capsys.readouterr()).splitlines()
    advice = [next((line for line in lines if phrase in line), None) for phrase in scenario.phrases]
    assert all(advice), lines
    judges = judges if isinstance(judges, tuple) else [judges] * len(scenario.remedies)
    for remedy, judge in zip(map(shlex.split, scenario.remedies), judges, strict=True):
        assert any(word in " ".join(advice) for word in remedy if word.startswith("--") or word in commands.NAMES)
        shutil.rmtree("out", ignore_errors=True)
        said = cli(*(remedy if remedy[0] in commands.NAMES else words + remedy)).text
        assert "stored" in remedy or not any(phrase in said for phrase in scenario.phrases), said
        judge()


def test_no_message_is_left_out():
    known = [*(phrase for scenario in SCENARIOS for phrase in scenario.phrases), *FOLLOWED_IN, *NO_ADVICE]
    assert len(found := messages()) > 100
    assert [message for message in found if not any(phrase in message for phrase in known)] == []
    tests = {
        name for path in (ROOT / "tests").rglob("test_*.py") for name in re.findall(r"def (\w+)", path.read_text())
    }
    assert set(FOLLOWED_IN.values()) - tests == set()
