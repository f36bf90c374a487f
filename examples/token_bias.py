"""Transform and sample an array of logits, with no model."""

from logit_loom.core import Sampling
from logit_loom.transforms import Ban, Pipeline, TokenBias, sample

pipeline = Pipeline([TokenBias({2: 2.5}), Ban([0])])
logits = pipeline.apply([3.0, 2.0, 1.0, 0.0])
print("logits:", logits.tolist())
print("greedy token:", sample(logits, Sampling(temperature=0)).token)
for record in pipeline.records:
    print(f"{record.name}: {record.calls} call, id {record.id}")
