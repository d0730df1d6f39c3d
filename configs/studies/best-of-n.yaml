# Does a PRM that is trained only on realized outcomes improve a policy that has learned only the output format?
market: sim:easy,bars=512
episodes: 32
agents:
  - name: best-of-4
    train: sft
    training: &format-only {teacher: random, steps: 24, batch_size: 4}
    best_of: 4
    prm_training: {}
  - name: one-sample
    train: sft
    training: *format-only
    temperature: 1
  - oracle
