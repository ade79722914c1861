// Runs a shipped file from Node on the inputs.json that onnx_runner.py left beside it, and prints its answers.
const fs = require("fs");
const ort = require("onnxruntime-node");

async function main(directory) {
  const read = (name) => JSON.parse(fs.readFileSync(`${directory}/${name}`));
  const cells = read("inputs.json");
  const feeds = {};
  for (const { name, type } of read("model.json").inputs) {
    const values = type === "string" ? cells[name] : Float64Array.from(cells[name], (cell) => cell ?? NaN);
    feeds[name] = new ort.Tensor(type === "string" ? "string" : "float64", values, [values.length]);
  }
  const session = await ort.InferenceSession.create(`${directory}/model.onnx`);
  const outputs = await session.run(feeds);
  console.log(JSON.stringify({ answers: Array.from((outputs.probabilities ?? outputs.prediction).data) }));
}

main(process.argv[2]);
