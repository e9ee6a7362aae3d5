// Methods of every kind. Four threads rest in deep stacks. It prints its pid, and then answers each line with one.
using System;
using System.Collections.Generic;
using System.Diagnostics;
using System.Reflection.Emit;
using System.Runtime.CompilerServices;
using System.Runtime.InteropServices;
using System.Threading;

namespace Game {
    public class Player {
        public static int Health = 1000;

        [MethodImpl(MethodImplOptions.NoInlining)] public void Hurt(int amount) { Health -= amount; }
        [MethodImpl(MethodImplOptions.NoInlining)] public void Heal(int amount) { Hurt(-amount); }
        [MethodImpl(MethodImplOptions.NoInlining)] public void Heal(string potion, ref List<int[]> used) { Heal(potion.Length); }
        [MethodImpl(MethodImplOptions.NoInlining)] public void Heal(Player other) { }
        [MethodImpl(MethodImplOptions.NoInlining)] public T Echo<T>(T value) { return value; }
        [MethodImpl(MethodImplOptions.NoInlining)] public void Dance() { }
        [MethodImpl(MethodImplOptions.NoInlining)] public void Die() { Fight.Crash(IntPtr.Zero); }
    }

    public class Box<T> {
        [MethodImpl(MethodImplOptions.NoInlining)] public T Open() { return default(T); }
    }

    public class Unused {
        public void Never() { }
    }

    public static class Fight {
        delegate int Comparer(IntPtr left, IntPtr right);
        [DllImport("libc")] static extern void qsort(int[] items, IntPtr count, IntPtr size, Comparer comparer);
        [DllImport("libc", EntryPoint = "strlen")] public static extern int Crash(IntPtr text);
        [DllImport("libc")] static extern int pause();
        [DllImport("libc")] static extern int gettid();

        static readonly Player player = new Player();
        static string stacks; // as Mono itself sees them
        static readonly SemaphoreSlim parked = new SemaphoreSlim(0);

        [MethodImpl(MethodImplOptions.NoInlining)]
        static int Park() {
            stacks += ";" + gettid();
            foreach (var frame in new StackTrace().GetFrames()) stacks += " " + frame.GetMethod().Name;
            parked.Release();
            while (true) pause();
        }

        static void InLibrary() { new List<int> { 1, 2 }.ForEach(_ => Array.Sort(new[] { "a", "b" }, (a, b) => Park())); }
        static void InCallback() { qsort(new[] { 1, 2 }, (IntPtr)2, (IntPtr)4, (a, b) => Park()); }
        static void InFinally() { try { player.Hurt(0); } finally { Park(); } }
        static class Late { public static int Value; static Late() { Value = Park(); } }
        [MethodImpl(MethodImplOptions.NoInlining)] static int UseLate() { return Late.Value; }
        static void InCompiler() { UseLate(); }

        [MethodImpl(MethodImplOptions.NoInlining)] static void Round() { player.Heal(1); }

        static void Generate(string name) {
            var method = new DynamicMethod(name, null, null, typeof(Fight), true);
            var code = method.GetILGenerator();
            code.Emit(OpCodes.Ldc_I4_1);
            code.Emit(OpCodes.Stsfld, typeof(Player).GetField("Health"));
            code.Emit(OpCodes.Ret);
            (generated = (Action)method.CreateDelegate(typeof(Action)))();
        }
        public static Action generated;

        static void OnThread(ThreadStart job) {
            var thread = new Thread(job);
            thread.Start();
            thread.Join();
        }

        static void InOtherDomain() { player.Hurt(0); }

        static string Obey(string line) {
            if (line == "stacks") return stacks;
            if (line == "hurt") return ((ulong)typeof(Player).GetMethod("Hurt").MethodHandle.GetFunctionPointer()).ToString();
            if (line == "round") Round();
            else if (line == "dance") player.Dance();
            else if (line == "die") player.Die();
            else if (line == "domain") (domain = AppDomain.CreateDomain("other")).DoCallBack(InOtherDomain);
            else if (line == "unload") AppDomain.Unload(domain);
            else if (line == "forget") { generated = null; GC.Collect(); GC.WaitForPendingFinalizers(); }
            else OnThread(() => Generate(line));
            return "done";
        }
        static AppDomain domain;

        static void Main() {
            var used = new List<int[]>();
            player.Heal("", ref used);
            player.Echo(1);
            player.Echo(1.5);
            new Box<long>().Open();
            new Box<byte>().Open();
            foreach (var job in new ThreadStart[] { InLibrary, InCallback, InFinally, InCompiler }) {
                new Thread(job) { IsBackground = true }.Start();
                parked.Wait();
            }
            Console.WriteLine(Process.GetCurrentProcess().Id);
            for (string line; (line = Console.ReadLine()) != null;) Console.WriteLine(Obey(line));
            Process.GetCurrentProcess().Kill();
        }
    }
}
