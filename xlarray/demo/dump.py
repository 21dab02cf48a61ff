"""A scheduled HLO module, as XLA dumps one after optimisation.

It is a training step on eight devices. Activations make its peak, it sums a gradient over the
devices, and it must copy `history` to write one row, because that argument is not donated.
"""

TRAIN_STEP = """\
HloModule train_step, is_scheduled=true, replica_count=8

sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT total = f32[] add(a, b)
}

ENTRY main {
  weights = f32[4096,4096] parameter(0), metadata={op_name="weights"}
  batch = f32[8192,4096] parameter(1), metadata={op_name="batch"}
  history = f32[2048,4096] parameter(2), metadata={op_name="history"}
  step = s32[] parameter(3), metadata={op_name="step"}
  hidden = f32[8192,4096] dot(batch, weights), lhs_contracting_dims={1}, rhs_contracting_dims={0},
    metadata={source_file="train.py" source_line=11}
  slope = f32[8192,4096] tanh(hidden),
    metadata={source_file="train.py" source_line=11}
  local = f32[4096,4096] dot(batch, slope), lhs_contracting_dims={0}, rhs_contracting_dims={0},
    metadata={source_file="train.py" source_line=12}
  gradient = f32[4096,4096] all-reduce(local), replica_groups=[1,8]<=[8], to_apply=sum,
    metadata={source_file="train.py" source_line=13}
  row = f32[1,4096] slice(gradient), slice={[0:1], [0:4096]}
  zero = s32[] constant(0)
  copied = f32[2048,4096] copy(history)
  logged = f32[2048,4096] dynamic-update-slice(copied, row, step, zero),
    metadata={source_file="train.py" source_line=14}
  updated = f32[4096,4096] subtract(weights, gradient),
    metadata={source_file="train.py" source_line=15}
  ROOT result = (f32[4096,4096], f32[2048,4096]) tuple(updated, logged)
}
"""
