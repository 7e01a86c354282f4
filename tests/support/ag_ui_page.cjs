// AG-UI's own client, which verifies the order of events. Each line of input is one run.
const readline = require("node:readline");
const { HttpAgent } = require("@ag-ui/client");

const agent = new HttpAgent({ url: "", threadId: process.argv[2] });
const say = (what) => process.stdout.write(JSON.stringify(what) + "\n");
console.warn = console.error = (...words) => say({ warning: words.join(" ") });

const onMessagesChanged = ({ messages }) => void say({ shown: messages });

async function main() {
  for await (const line of readline.createInterface({ input: process.stdin })) {
    const { url, headers, add, state, ...parameters } = JSON.parse(line);
    Object.assign(agent, { url, headers });
    agent.addMessages(add);
    if (state) agent.setState({ ...agent.state, ...state });
    let failure = null;
    try {
      await agent.runAgent(parameters, { onEvent: ({ event }) => void say({ event }), onMessagesChanged });
    } catch (error) {
      failure = String(error);
    }
    say({ failure, messages: agent.messages, state: agent.state });
  }
}

main();
