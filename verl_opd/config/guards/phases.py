"""The rules of each command, in four phases. A rule is a function `(config, facts)` that yields findings."""

from collections.abc import Callable
from dataclasses import dataclass, replace

from omegaconf import DictConfig

from verl_opd.config.guards import (
    adapter_rules,
    alignment_rules,
    answer_rules,
    column_rules,
    conversation_rules,
    count_rules,
    data_rules,
    defaults,
    dropout_rules,
    engine_rules,
    evaluation_rules,
    folder_rules,
    function_rules,
    generation_rules,
    given_rules,
    head_rules,
    horizon_rules,
    image_rules,
    inputs,
    key_rules,
    megatron_rules,
    model_rules,
    need_rules,
    objective_rules,
    parallelism_rules,
    prompt_rules,
    rate_rules,
    release_rules,
    resume_rules,
    reward_rules,
    rewrites,
    routing_rules,
    run_rules,
    sampler_rules,
    seed_rules,
    server_rules,
    tail_rules,
    teacher_rules,
    template_rules,
    turn_rules,
    untried_rules,
    value_rules,
)
from verl_opd.config.guards.facts import Facts
from verl_opd.config.guards.findings import Findings

Rule = Callable[[DictConfig, Facts], Findings]


@dataclass(frozen=True)
class Phases:
    """Any rule may refuse what it finds. The others still run, so that every problem is named at once."""

    read: tuple[Rule, ...]  # checks each key, and settles what follows from the config alone
    learn: tuple[Rule, ...]  # opens models, data, servers and the run folder; fills in facts, and changes no key
    decide: tuple[Rule, ...]  # settles what follows from the facts
    refuse: tuple[Rule, ...]  # changes nothing, so its order is only that of the messages
    runs_the_student: bool = True


# The phases follow only if these refuse nothing, since their rules would crash on another release or engine.
PRECONDITIONS = (release_rules.releases_fit, untried_rules.engine_is_fsdp_or_megatron)
_ENGINES = (release_rules.vllm_fits, untried_rules.engines_have_run)
_KEYS = (
    defaults.missing_keys_get_defaults,
    key_rules.keys_are_known,
    key_rules.secrets_are_given,
    key_rules.moved_keys_are_unset,
    defaults.added_teachers_get_defaults,
    inputs.read_registries,
    rate_rules.rate_gets_a_stand_in,
    value_rules.values_in_range,
    seed_rules.seeds_follow_the_runs,
)
KEYS_ALONE = Phases(read=_KEYS, learn=(), decide=(), refuse=())
TRAINING = Phases(
    read=(
        *_KEYS,
        function_rules.signatures_fit,
        function_rules.teachers_divergences_fit,
        *rewrites.FROM_THE_CONFIG_ALONE,
        engine_rules.transformers_engines_get_defaults,
        conversation_rules.prompts_continue_by_themselves,
        function_rules.objective_is_described,
    ),
    learn=(
        inputs.read_models,
        alignment_rules.alignments_are_chosen,
        template_rules.student_has_a_template,
        inputs.read_data,
        count_rules.prompts_are_counted,
        column_rules.columns_are_numbers,
        resume_rules.checkpoint_is_found,
        image_rules.processors_are_compared,
        template_rules.teachers_templates_are_compared,
        inputs.teachers_are_described,
        model_rules.files_fit,
        model_rules.exact_attention_and_packing_are_found,
        adapter_rules.students_adapter_is_examined,
        adapter_rules.frozen_head_keeps_stop_tokens,
        adapter_rules.teachers_adapters_are_applied,
        head_rules.megatron_hands_over_hidden_states,
        alignment_rules.bytes_are_known,
        turn_rules.call_formats_are_compared,
        prompt_rules.prompt_functions_can_work,
        prompt_rules.teacher_prompts_can_be_made,
        server_rules.contexts_are_long_enough,
    ),
    decide=(
        template_rules.borrowed_template_is_set,
        model_rules.attention_and_packing_are_set,
        adapter_rules.students_adapter_is_trained,
        adapter_rules.standalone_rollouts_get_the_adapter,
        engine_rules.adapted_experts_are_merged,
        dropout_rules.dropout_is_off_unless_asked,
        megatron_rules.betas_are_applied,
        count_rules.epochs_last_for_the_steps,
        rewrites.no_idle_reward_workers,
        server_rules.pool_scores_chosen_ids,
        server_rules.pool_has_room_for_teacher_prompts,
        server_rules.engines_are_started_for_the_runs_lengths,
        rate_rules.rate_is_chosen,
        tail_rules.tail_is_chosen,
        sampler_rules.sampler_reports_the_policy,
        resume_rules.resume_is_planned,
    ),
    refuse=(
        model_rules.quantized_models_can_be_loaded,
        release_rules.peft_fits,
        adapter_rules.adapter_is_the_engines,
        head_rules.head_is_as_asked,
        *objective_rules.RULES,
        *function_rules.RULES,
        *need_rules.RULES,
        *teacher_rules.RULES,
        *image_rules.RULES,
        *routing_rules.RULES,
        *alignment_rules.RULES,
        *turn_rules.RULES,
        server_rules.server_keys_have_a_server,
        conversation_rules.prompts_are_rendered_whole,
        count_rules.prompts_are_enough,
        *data_rules.RULES,
        *reward_rules.RULES,
        *given_rules.RULES,
        *horizon_rules.RULES,
        answer_rules.answers_can_be_read,
        *parallelism_rules.RULES,
        *megatron_rules.RULES,
        engine_rules.engines_can_run,
        *_ENGINES,
        untried_rules.training_has_run,
        *run_rules.RULES,
        *folder_rules.RULES,
    ),
)
_OF_TRAINING_ALONE = (untried_rules.training_has_run, routing_rules.teachers_can_share_a_row)
EVALUATION = replace(
    TRAINING,
    read=(evaluation_rules.nothing_is_trained, *TRAINING.read),
    learn=tuple(
        evaluation_rules.candidates_are_described if rule is inputs.teachers_are_described else rule
        for rule in TRAINING.learn
    ),
    decide=(evaluation_rules.candidates_get_every_row, *TRAINING.decide),
    refuse=(
        *(rule for rule in TRAINING.refuse if rule not in _OF_TRAINING_ALONE),
        evaluation_rules.scores_can_be_given,
    ),
)
GENERATION = Phases(
    read=(
        *_KEYS,
        generation_rules.named_teachers_are_on,
        engine_rules.transformers_engines_get_defaults,
        rewrites.sampled_prompts_stay_the_same,
    ),
    learn=(
        inputs.read_models,
        template_rules.student_has_a_template,
        inputs.teachers_are_described,
        model_rules.files_fit,
    ),
    decide=(template_rules.borrowed_template_is_set,),
    refuse=(
        teacher_rules.placement_is_complete,
        routing_rules.teachers_can_be_told_apart,
        routing_rules.some_teacher_has_a_weight,
        server_rules.server_keys_have_a_server,
        engine_rules.writers_can_run,
        *_ENGINES,
        *generation_rules.RULES,
    ),
    runs_the_student=False,
)
