// Waits for a call that never ends, and whose child has the first argument on its command line.

import { open, python, TREE } from "./support.mjs";

await (await open()).call(TREE, process.argv[2], python());
