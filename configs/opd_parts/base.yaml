# @package _global_
# What every `algorithm=` preset shares. The defaults are for GPUs.
defaults:
  - keys@_global_
  - _self_

# Internal: how the plugin knows that it is selected, which keys were typed, and a sweep's trial.
verl_opd:
  preset: ???
  typed: []
  trial: null
  strategies: {dp: fsdp2}
  stale_rollouts: {colocate_async: token, separate_async: token}

algorithm:
  _target_: verl_opd.integration.config_classes.AlgorithmConfig
  rollout_correction:
    # Importance weights correct the stale rollouts of the async modes.
    rollout_is: ${oc.select:verl_opd.stale_rollouts.${trainer.v1.trainer_mode},null}

distillation:
  _target_: verl_opd.integration.config_classes.DistillationConfig
  distillation_loss:
    _target_: verl_opd.integration.config_classes.DistillationLossConfig
    # A divergence (a name in verl_opd.objectives, or your own), a mode of verl's registry, or null for no direct loss.
    loss_mode: null
    topk: 64
    # null follows algorithm.adv_estimator: every estimator but `opd` uses task rewards.
    use_task_rewards: null
  teacher_models:
    teacher_model:
      _target_: verl_opd.integration.config_classes.TeacherConfig

data:
  train_files: null
  # null: no validation.
  val_files: null
  train_batch_size: 128
  max_prompt_length: 1024
  max_response_length: 2048
  # Otherwise verl cuts the start off a long prompt.
  filter_overlong_prompts: true

actor_rollout_ref:
  model:
    path: null
    # auto packs the samples of each model for which that is exact; true refuses the others.
    use_remove_padding: auto
  actor:
    strategy: ${oc.select:verl_opd.strategies.${model_engine},${model_engine}}
    # One update per batch.
    ppo_mini_batch_size: ${data.train_batch_size}
    use_dynamic_bsz: true
    checkpoint:
      # hf_model is the copy that transformers loads.
      save_contents: [model, optimizer, extra, hf_model]
  rollout:
    name: vllm
    tensor_model_parallel_size: 1
    agent:
      agent_loop_manager_class: verl_opd.integration.rollout.agent_worker.AgentManager

trainer:
  project_name: verl_opd
  experiment_name: ${verl_opd.preset}
  logger: [console]
  # The last step is saved too.
  save_freq: 100
  v1:
    separate_async:
      parameter_sync_step: 1
