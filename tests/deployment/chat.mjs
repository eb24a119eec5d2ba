// Calls two zod tools, sends their results back, and prints the calls and the streamed answer: chat.mjs URL KEY
import OpenAI from "openai";
import { zodFunction } from "openai/helpers/zod";
import { z } from "zod";

const [baseURL, apiKey] = process.argv.slice(2);
const client = new OpenAI({ baseURL, apiKey, maxRetries: 0 });
const Booking = z.object({ role: z.enum(["guest", "host"]), seats: z.int().min(1).max(9) });
// No grammar can enforce a look-ahead, so this one is offered without `strict`.
const Invite = z.object({ name: z.string().max(12).regex(/^(?!admin)/), email: z.email().max(24) });
const book = zodFunction({ name: "book", parameters: Booking });
const invite = { type: "function", function: { name: "invite", parameters: z.toJSONSchema(Invite) } };
const messages = [{ role: "user", content: "Book a seat, and invite ada@example.com" }];
const common = { model: "tiny", messages, tools: [book, invite], temperature: 0 };

const calls = {};
for (const [name, schema] of Object.entries({ book: Booking, invite: Invite })) {
  const tool_choice = { type: "function", function: { name } };
  const { message } = (await client.chat.completions.create({ ...common, tool_choice, max_tokens: 400 })).choices[0];
  const [call] = message.tool_calls;
  calls[name] = schema.parse(JSON.parse(call.function.arguments));
  messages.push(message, { role: "tool", tool_call_id: call.id, content: "Done" });
}
// With a strict tool on offer, the client throws at a reply that reaches its limit.
const answer = await client.chat.completions.stream({ ...common, tools: [invite], max_tokens: 8 }).finalChatCompletion();
console.log(JSON.stringify({ calls, answer }));
