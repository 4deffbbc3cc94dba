# PPO with the bonus: apt. See docs/zoo.md. Written by generate.py: edit that, or a copy.

default: &default
  n_timesteps: 1000000
  policy: MlpPolicy
  n_envs: 16
  n_steps: 128
  batch_size: 256
  n_epochs: 10
  learning_rate: 0.0003
  callback: sb3_explore.ExploreCallback
  vec_env_wrapper:
  - sb3_explore.VecExplore: {bonus: apt}

atari: &atari
  n_timesteps: 50000000
  policy: CnnPolicy
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  n_envs: 8
  n_steps: 128
  batch_size: 256
  n_epochs: 4
  learning_rate: lin_2.5e-4
  clip_range: lin_0.1
  ent_coef: 0.01
  callback: sb3_explore.ExploreCallback
  vec_env_wrapper:
  - sb3_explore.VecExplore: {bonus: apt}

SparseMountainCar-v0: &SparseMountainCar-v0
  <<: *default
  n_timesteps: 5000000
  policy_kwargs:
    net_arch: [32]

SparseMountainCarPixels-v0:
  <<: *SparseMountainCar-v0
  vec_env_wrapper:
  - sb3_explore.VecExplore: {bonus: apt, features: pixels, standardize: false}

SparseCartPoleSwingup-v0:
  <<: *SparseMountainCar-v0
  env_wrapper:
  - gymnasium.wrappers.RescaleAction: {min_action: -1, max_action: 1}

SparseDoublePendulum-v0:
  <<: *SparseMountainCar-v0
  env_wrapper:
  - gymnasium.wrappers.RescaleAction: {min_action: -1, max_action: 1}
  normalize: {norm_obs: true, norm_reward: false}

SparseHalfCheetah-x5-v0:
  <<: *SparseMountainCar-v0
  policy_kwargs:
    net_arch: [64, 32]
  normalize: {norm_obs: true, norm_reward: false}

SparseGridWorld-v0: &SparseGridWorld-v0
  <<: *default
  n_timesteps: 5000000
  n_envs: 64
  batch_size: 2048
  normalize: {norm_obs: false, norm_reward: true}
  policy_kwargs:
    net_arch: [64, 64]

SparsePendulum-v0:
  <<: *SparseGridWorld-v0
  env_wrapper:
  - gymnasium.wrappers.RescaleAction: {min_action: -1, max_action: 1}

SparseHalfCheetah-x20-v0:
  <<: *SparseGridWorld-v0
  n_envs: 16
  batch_size: 256
  normalize: {norm_obs: true, norm_reward: true}

SparseAnt-x10-v0:
  <<: *SparseGridWorld-v0
  normalize: {norm_obs: true, norm_reward: true}
  policy_kwargs:
    net_arch: [64, 64]
    log_std_init: -1

SparseHumanoidStandup-z1-v0:
  <<: *SparseGridWorld-v0
  normalize: {norm_obs: true, norm_reward: true}
  env_wrapper:
  - gymnasium.wrappers.RescaleAction: {min_action: -1, max_action: 1}

FreewayNoFrameskip-v4:
  <<: *atari

FrostbiteNoFrameskip-v4:
  <<: *atari

GravitarNoFrameskip-v4:
  <<: *atari

MontezumaRevengeNoFrameskip-v4:
  <<: *atari

SolarisNoFrameskip-v4:
  <<: *atari

VentureNoFrameskip-v4:
  <<: *atari
