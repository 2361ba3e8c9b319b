"""Train with Keras 3 on any backend, with sample weights."""

import clicks
import keras

from gpuloader.keras import Loader

loader = Loader(clicks.dataset(), 128, shuffle=True, lists=4)
weighted = loader.map(lambda x, label: ((x["user"], x["items"]), label, x["weight"]))

user = keras.Input((), dtype="int32")
items = keras.Input((4,), dtype="int32")
history = keras.ops.mean(keras.layers.Embedding(clicks.IDS, 1)(items), axis=1)
model = keras.Model((user, items), keras.layers.Embedding(clicks.IDS, 1)(user) + history)
model.compile(keras.optimizers.Adam(0.1), keras.losses.BinaryCrossentropy(from_logits=True))
model.fit(weighted, epochs=3, verbose=2)
print(f"loss {model.evaluate(weighted, verbose=0):.3f}")
