// Usage: node score.mjs DIRECTORY TOKENIZER_PACKAGE RUNTIME_PACKAGE < texts.json
// Prints the exported model's probabilities for each text, as JSON.
import { readFileSync } from "node:fs";

const [directory, tokenizerPackage, runtimePackage] = process.argv.slice(2);
const { Tokenizer } = await import(tokenizerPackage);
const { InferenceSession, Tensor } = await import(runtimePackage);

const content = readFileSync(`${directory}/tokenizer.json`, "utf8");
const isNative = tokenizerPackage === "tokenizers";
const tokenizer = isNative ? Tokenizer.fromString(content) : new Tokenizer(JSON.parse(content), {});
const session = await InferenceSession.create(readFileSync(`${directory}/model.onnx`));

const rows = [];
for (const text of JSON.parse(readFileSync(0, "utf8"))) {
  const encoding = await tokenizer.encode(text);
  const ids = isNative ? encoding.getIds() : encoding.ids;
  const input = new Tensor("int64", BigInt64Array.from(ids, BigInt), [1, ids.length]);
  rows.push([...(await session.run({ ids: input })).probabilities.data]);
}
console.log(JSON.stringify(rows));
