# TRPO with the bonus: hash-bass. See docs/zoo.md. Written by generate.py: edit that, or a copy.

atari: &atari
  n_timesteps: 50000000
  policy: CnnPolicy
  env_wrapper: [stable_baselines3.common.atari_wrappers.AtariWrapper, sb3_explore.BassScreen]
  frame_stack: 4
  n_envs: 16
  n_steps: 512
  batch_size: 512
  target_kl: 0.01
  callback: sb3_explore.ExploreCallback
  vec_env_wrapper:
  - sb3_explore.VecExplore: {bonus: hash, features: bass}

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
