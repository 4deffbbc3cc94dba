# TRPO with the bonus: crl-literal. See docs/zoo.md. Written by generate.py: edit that, or a copy.

default: &default
  n_timesteps: 1000000
  policy: MlpPolicy
  n_envs: 10
  n_steps: 500
  batch_size: 500
  target_kl: 0.01
  callback: sb3_explore.ExploreCallback
  vec_env_wrapper:
  - sb3_explore.VecCRL: {n_clusters: 32, eta: 0.1, combine: reward, weight: 0.01}

atari: &atari
  n_timesteps: 50000000
  policy: CnnPolicy
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper]
  frame_stack: 4
  n_envs: 16
  n_steps: 512
  batch_size: 512
  target_kl: 0.01
  callback: sb3_explore.ExploreCallback
  vec_env_wrapper:
  - sb3_explore.VecCRL: {n_clusters: 16, eta: 0.1, combine: reward, weight: 0.01}

SparseMountainCar-v0: &SparseMountainCar-v0
  <<: *default
  n_timesteps: 5000000
  policy_kwargs:
    net_arch: [32]

SparseMountainCarPixels-v0:
  <<: *SparseMountainCar-v0
  vec_env_wrapper:
  - sb3_explore.VecCRL: {n_clusters: 32, eta: 0.1, combine: reward, weight: 0.01, features: pixels, standardize: false}

SparseCartPoleSwingup-v0:
  <<: *SparseMountainCar-v0
  policy_kwargs:
    net_arch: [32]
    log_std_init: 1
  env_wrapper:
  - gymnasium.wrappers.RescaleAction: {min_action: -1, max_action: 1}
  learning_rate: 0.01
  cg_damping: 0.01
  gae_lambda: 0.5

SparseDoublePendulum-v0:
  <<: *SparseMountainCar-v0
  vec_env_wrapper:
  - sb3_explore.VecCRL: {n_clusters: 64, eta: 0.1, combine: reward, weight: 0.01}
  env_wrapper:
  - gymnasium.wrappers.RescaleAction: {min_action: -1, max_action: 1}
  normalize: {norm_obs: true, norm_reward: false}
  learning_rate: 0.01
  cg_damping: 0.01

SparseHalfCheetah-x5-v0:
  <<: *SparseMountainCar-v0
  policy_kwargs:
    net_arch: [64, 32]
  normalize: {norm_obs: true, norm_reward: false}
  cg_damping: 0.01
  gae_lambda: 0.7

SparseGridWorld-v0: &SparseGridWorld-v0
  <<: *default
  n_timesteps: 5000000
  n_envs: 64
  n_steps: 128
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
  vec_env_wrapper:
  - sb3_explore.VecCRL: {n_clusters: 16, eta: 0.75, combine: reward, weight: 0.1}

FrostbiteNoFrameskip-v4:
  <<: *atari

GravitarNoFrameskip-v4:
  <<: *atari

MontezumaRevengeNoFrameskip-v4:
  <<: *atari
  vec_env_wrapper:
  - sb3_explore.VecCRL: {n_clusters: 264, eta: 0.75, combine: reward, weight: 0.1}

SolarisNoFrameskip-v4:
  <<: *atari
  vec_env_wrapper:
  - sb3_explore.VecCRL: {n_clusters: 16, eta: 0.5, combine: reward, weight: 0.01}

VentureNoFrameskip-v4:
  <<: *atari
